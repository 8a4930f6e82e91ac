include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/closeranks)

install(TARGETS closeranks EXPORT closeranks-targets)
install(DIRECTORY include/closeranks TYPE INCLUDE)
install(EXPORT closeranks-targets NAMESPACE closeranks:: DESTINATION ${package_dir})

write_basic_package_version_file(closeranks-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/closeranks-config.cmake ${PROJECT_BINARY_DIR}/closeranks-config-version.cmake
        DESTINATION ${package_dir})
