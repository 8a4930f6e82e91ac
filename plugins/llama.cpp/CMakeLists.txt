# A ggml backend that gives ggml-rpc-server the all-reduce of closeranks. See docs/llama-cpp.md.
cmake_minimum_required(VERSION 3.22)
project(ggml_closeranks LANGUAGES CXX)

set(LLAMA_CPP_DIR "" CACHE PATH "The source of llama.cpp")
set(LLAMA_CPP_BUILD_DIR "" CACHE PATH "Where llama.cpp was built; by default LLAMA_CPP_DIR/build")
if(NOT LLAMA_CPP_BUILD_DIR)
  set(LLAMA_CPP_BUILD_DIR ${LLAMA_CPP_DIR}/build)
endif()

if(NOT EXISTS "${LLAMA_CPP_DIR}/ggml/include/ggml-backend.h")
  message(FATAL_ERROR "LLAMA_CPP_DIR must name the source of llama.cpp, but is '${LLAMA_CPP_DIR}'")
endif()
file(STRINGS "${LLAMA_CPP_DIR}/ggml/include/ggml-backend.h" hook REGEX ggml_backend_comm_init_rank_t)
if(NOT hook)
  message(FATAL_ERROR "The llama.cpp in ${LLAMA_CPP_DIR} is too old: it has no "
                      "ggml_backend_comm_init_rank")
endif()
if(NOT EXISTS "${LLAMA_CPP_BUILD_DIR}/ggml/src/ggml-version.h")
  message(FATAL_ERROR "${LLAMA_CPP_BUILD_DIR} holds no build of llama.cpp. Build llama.cpp first, "
                      "and name its build folder in LLAMA_CPP_BUILD_DIR")
endif()
load_cache("${LLAMA_CPP_BUILD_DIR}" READ_WITH_PREFIX llama_ BUILD_SHARED_LIBS)
if(NOT llama_BUILD_SHARED_LIBS)
  message(FATAL_ERROR "A static llama.cpp cannot load this backend. Build llama.cpp with "
                      "-DBUILD_SHARED_LIBS=ON")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(closeranks 0.1 REQUIRED)

# The program that loads the backend provides ggml's functions.
add_library(ggml-closeranks MODULE backend.cpp communicator.cpp network.cpp)
target_compile_features(ggml-closeranks PRIVATE cxx_std_20)
target_compile_options(ggml-closeranks PRIVATE -Wall -Wextra)
set_target_properties(ggml-closeranks PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(ggml-closeranks SYSTEM PRIVATE
  "${LLAMA_CPP_DIR}/ggml/include" "${LLAMA_CPP_DIR}/ggml/src" "${LLAMA_CPP_BUILD_DIR}/ggml/src")
target_link_libraries(ggml-closeranks PRIVATE closeranks::shared)
