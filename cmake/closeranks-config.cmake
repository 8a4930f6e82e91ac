include(${CMAKE_CURRENT_LIST_DIR}/closeranks-shared.cmake)
# A wheel has no static library.
if(EXISTS ${CMAKE_CURRENT_LIST_DIR}/closeranks-static.cmake)
  include(CMakeFindDependencyMacro)
  find_dependency(Threads)
  include(${CMAKE_CURRENT_LIST_DIR}/closeranks-static.cmake)
endif()
