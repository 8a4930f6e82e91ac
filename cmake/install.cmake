include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/closeranks)
set(component COMPONENT library)
# A wheel takes all that is installed by default. The archive would double its size, and it can
# hold no symbolic link, so a linker script stands for libcloseranks.so there.
set(outside_wheels ${component})
if(SKBUILD)
  list(APPEND outside_wheels EXCLUDE_FROM_ALL)
  file(WRITE ${PROJECT_BINARY_DIR}/linker-script "INPUT(libcloseranks.so.${PROJECT_VERSION_MAJOR})\n")
  install(FILES ${PROJECT_BINARY_DIR}/linker-script TYPE LIB RENAME libcloseranks.so)
  # The loader does not search a Python environment by itself.
  set(rpath_flag " -Wl,-rpath,\${libdir}")
endif()

install(TARGETS closeranks_shared EXPORT closeranks-shared LIBRARY NAMELINK_SKIP ${component})
install(TARGETS closeranks_shared LIBRARY NAMELINK_ONLY ${outside_wheels})
install(TARGETS closeranks EXPORT closeranks-static ARCHIVE ${outside_wheels})
install(DIRECTORY include/closeranks TYPE INCLUDE ${component})
install(EXPORT closeranks-shared NAMESPACE closeranks:: DESTINATION ${package_dir} ${component})
install(EXPORT closeranks-static NAMESPACE closeranks:: DESTINATION ${package_dir}
        ${outside_wheels})

write_basic_package_version_file(closeranks-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/closeranks-config.cmake ${PROJECT_BINARY_DIR}/closeranks-config-version.cmake
        DESTINATION ${package_dir} ${component})

# Its paths are relative to itself, so that it holds under any --prefix.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/closeranks.pc.in closeranks.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/closeranks.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        ${component})
