include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/closeranks)
# A wheel takes all that is installed by default, so its build installs these only on request.
set(component COMPONENT library)
if(CLOSERANKS_PYTHON)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()

install(TARGETS closeranks closeranks_shared EXPORT closeranks-targets
        ARCHIVE ${component} LIBRARY ${component})
install(DIRECTORY include/closeranks TYPE INCLUDE ${component})
install(EXPORT closeranks-targets NAMESPACE closeranks:: DESTINATION ${package_dir} ${component})

write_basic_package_version_file(closeranks-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/closeranks-config.cmake ${PROJECT_BINARY_DIR}/closeranks-config-version.cmake
        DESTINATION ${package_dir} ${component})

# Its paths are relative to itself, so that it holds under any --prefix.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/closeranks.pc.in closeranks.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/closeranks.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        ${component})
