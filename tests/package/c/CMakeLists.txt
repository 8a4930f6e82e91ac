# A user's project that has no C++ at all.
cmake_minimum_required(VERSION 3.22)
project(closeranks_c_user LANGUAGES C)

find_package(closeranks 0.1 REQUIRED)
add_executable(all_reduce ../../../examples/all_reduce.c)
target_link_libraries(all_reduce PRIVATE closeranks::shared)
