# libcloseranks.so, linked from the static library's objects.
get_target_property(kernel_objects closeranks SOURCES)
list(FILTER kernel_objects INCLUDE REGEX "TARGET_OBJECTS")
add_library(closeranks_shared SHARED $<TARGET_OBJECTS:closeranks> ${kernel_objects})
add_library(closeranks::shared ALIAS closeranks_shared)

set(exports ${PROJECT_BINARY_DIR}/exports.map)
configure_file(cmake/exports.map ${exports} @ONLY)
set_target_properties(closeranks_shared PROPERTIES
  OUTPUT_NAME closeranks EXPORT_NAME shared
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINKER_LANGUAGE CXX LINK_DEPENDS ${exports})
target_compile_features(closeranks_shared INTERFACE cxx_std_20)
target_include_directories(closeranks_shared
  INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(closeranks_shared PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# nodelete: its threads run until the process ends, so dlclose() must not unmap their code.
target_link_options(closeranks_shared PRIVATE
  LINKER:--version-script=${exports} LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
