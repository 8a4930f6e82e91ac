# The library that jaxlib loads as its MPI. The loader exits if any name of the ABI is missing, so
# each one that XLA does not use becomes a zero, or a function that says it is not implemented.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS unused_names.txt)
file(READ unused_names.txt text)
string(REGEX MATCHALL "[A-Za-z0-9_]+" names "${text}")
set(definitions "")
foreach(name IN LISTS names)
  set(extension "")
  if(name MATCHES "^Query_.*_support$")
    set(extension X)
  endif()
  if(name MATCHES "[a-z]")
    string(APPEND definitions "void MPI${extension}ABI_${name}() { refuse(\"MPI_${name}\"); }\n")
  else()
    string(APPEND definitions "long long MPIABI_${name} = 0;\n")
  endif()
endforeach()
file(CONFIGURE OUTPUT unused.cpp CONTENT [[
void refuse(const char* name);
#pragma GCC visibility push(default)
extern "C" {
@definitions@}
]] @ONLY)

add_library(closeranks_mpi MODULE abi.cpp ${CMAKE_CURRENT_BINARY_DIR}/unused.cpp)
target_include_directories(closeranks_mpi PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(closeranks_mpi PRIVATE Python::Module)
add_dependencies(_native closeranks_mpi)
install(TARGETS closeranks_mpi LIBRARY DESTINATION .)
