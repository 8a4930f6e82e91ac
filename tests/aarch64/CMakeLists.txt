# The kernels and their tests alone, for a cross compiler. They take their flags from src/numerics.
cmake_minimum_required(VERSION 3.22)
project(closeranks_aarch64 LANGUAGES CXX)

get_filename_component(PROJECT_SOURCE_DIR ../.. ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# The host's GoogleTest is built for the host, but Debian ships the source too.
set(gtest /usr/src/googletest/googletest)
add_library(gtest_main STATIC ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
target_include_directories(gtest_main SYSTEM PUBLIC ${gtest}/include PRIVATE ${gtest})
target_compile_options(gtest_main PRIVATE -O0)
add_library(GTest::gtest_main ALIAS gtest_main)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Werror)
add_library(closeranks STATIC)
add_library(closeranks_internals ALIAS closeranks)
target_include_directories(closeranks PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
set_target_properties(closeranks PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(closeranks PRIVATE -Wno-subobject-linkage)
add_subdirectory(${PROJECT_SOURCE_DIR}/src/base base)
add_subdirectory(${PROJECT_SOURCE_DIR}/src/numerics numerics)

include(${PROJECT_SOURCE_DIR}/tests/cpp/numerics.cmake)
# Static, so that qemu needs no libraries.
target_link_options(closeranks_numerics_tests PRIVATE -static)
