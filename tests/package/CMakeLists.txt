# A user's project, built against the installed library.
cmake_minimum_required(VERSION 3.22)
project(closeranks_user LANGUAGES CXX)

find_package(closeranks 0.1 REQUIRED)
add_executable(all_reduce ../../examples/all_reduce.cpp)
target_link_libraries(all_reduce PRIVATE closeranks::closeranks)
