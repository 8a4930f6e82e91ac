# A project of its own, because it needs Clang and instruments the whole library. See fuzz.mk.
cmake_minimum_required(VERSION 3.22)
project(closeranks_fuzzers LANGUAGES CXX)

add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
                    -gline-tables-only -fno-omit-frame-pointer)
# Clang 14 cannot compile coroutines with this check.
add_compile_options(-fno-sanitize=function)
# GCC defines this by itself.
add_compile_definitions(__SANITIZE_ADDRESS__)

# The kernels parse nothing, so only the bounds of the portable ones matter. The other checks and
# instruction sets would take minutes to compile.
set(CMAKE_SYSTEM_PROCESSOR portable)
add_subdirectory(../.. library EXCLUDE_FROM_ALL)
target_compile_options(closeranks_kernels_portable PRIVATE
                       -O0 -fno-sanitize=fuzzer-no-link,undefined)

foreach(name link membership store)
  file(GLOB sources CONFIGURE_DEPENDS ${name}_*.cpp)
  add_executable(${name}_fuzzer ${sources})
  set_target_properties(${name}_fuzzer PROPERTIES UNITY_BUILD ON)
  target_link_libraries(${name}_fuzzer PRIVATE closeranks_internals)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer,address,undefined)
endforeach()

# The linker takes link_stand_ins.cpp's definitions, which come before the library's own. A call
# that was inlined would miss them.
target_link_options(link_fuzzer PRIVATE LINKER:--allow-multiple-definition)
target_compile_options(closeranks PRIVATE -fno-inline)
