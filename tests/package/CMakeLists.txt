# A user's C++ project, built against the installed libraries.
cmake_minimum_required(VERSION 3.22)
project(closeranks_user LANGUAGES CXX)

find_package(closeranks 0.1 REQUIRED)
add_executable(all_reduce ../../examples/all_reduce.cpp)
target_link_libraries(all_reduce PRIVATE closeranks::closeranks)

add_executable(shared_user shared_user.cpp)
target_link_libraries(shared_user PRIVATE closeranks::shared)
set_target_properties(shared_user PROPERTIES CXX_VISIBILITY_PRESET hidden)
