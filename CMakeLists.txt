cmake_minimum_required(VERSION 3.22)
project(closeranks VERSION 0.1.0 LANGUAGES CXX)

option(CLOSERANKS_PYTHON "Build the Python module" OFF)
option(CLOSERANKS_TESTS "Build the C++ tests" OFF)
option(CLOSERANKS_BENCH "Build the native benchmark" OFF)
option(CLOSERANKS_WERROR "Treat warnings as errors" OFF)
set(CLOSERANKS_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize= takes them")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "closeranks runs on Linux only")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CLOSERANKS_WERROR)
  add_compile_options(-Werror)
endif()
if(CLOSERANKS_SANITIZE)
  add_compile_options(-fsanitize=${CLOSERANKS_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${CLOSERANKS_SANITIZE})
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

add_library(closeranks STATIC)
add_library(closeranks::closeranks ALIAS closeranks)
target_compile_features(closeranks PUBLIC cxx_std_20)
target_include_directories(closeranks
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(closeranks PUBLIC Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
# The Python module calls the shared library's private functions. exports.map sets those apart.
set_target_properties(closeranks PROPERTIES CXX_VISIBILITY_PRESET default)
# Whatever links the static library keeps its copy to itself, and calls it directly.
target_compile_options(closeranks PRIVATE -fno-semantic-interposition)
target_link_options(closeranks INTERFACE LINKER:--exclude-libs,libcloseranks.a)

# The library with its private headers, for the tests and the benchmark.
add_library(closeranks_internals INTERFACE)
target_include_directories(closeranks_internals INTERFACE src)
target_link_libraries(closeranks_internals INTERFACE closeranks)

# Each may include only those before it, which scripts/check-layers checks.
foreach(layer base numerics platform rendezvous transport membership collectives control runtime
              lifecycle parallel diagnostics api capi)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${layer}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/src/(numerics|transport/ucx)/[a-z_]+\\.cpp$")
  target_sources(closeranks PRIVATE ${sources})
endforeach()
# These two choose their sources by the machine.
add_subdirectory(src/numerics)
add_subdirectory(src/transport/ucx)
target_compile_definitions(closeranks PRIVATE CLOSERANKS_VERSION="${PROJECT_VERSION}")

# The standard headers take most of the compile time, so each layer is compiled as one unit.
# Tools that read the compile commands need the files one by one.
if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
  set_target_properties(closeranks PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes the included sources for headers, in which local types would be a mistake.
  target_compile_options(closeranks PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources closeranks SOURCES)
  foreach(source IN LISTS sources)
    # The checkout's own path may have a src in it too.
    string(REPLACE "${PROJECT_SOURCE_DIR}/src/" "" inside_src "${source}")
    if(inside_src MATCHES "^([a-z]+(/ucx|/experts)?)/[a-z0-9_/]+\\.cpp$")
      string(MAKE_C_IDENTIFIER ${CMAKE_MATCH_1} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endif()

include(cmake/shared.cmake)
include(cmake/install.cmake)
if(CLOSERANKS_PYTHON)
  add_subdirectory(python/native)
endif()
if(CLOSERANKS_TESTS)
  enable_language(C)
  enable_testing()
  find_package(GTest REQUIRED)
  include(GoogleTest)
  # ThreadSanitizer finds nothing in a test with one thread, and has an operator new of its own.
  string(COMPARE NOTEQUAL "${CLOSERANKS_SANITIZE}" thread with_single_threaded_tests)
  add_subdirectory(tests/c)
  add_subdirectory(tests/cpp)
  if(with_single_threaded_tests)
    add_subdirectory(tests/shortage)
    add_subdirectory(tests/simulation)
  endif()
endif()
if(CLOSERANKS_BENCH)
  add_subdirectory(bench)
endif()
