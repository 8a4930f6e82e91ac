find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_native PRIVATE closeranks::shared)
# An RPATH comes before LD_LIBRARY_PATH, which may lead to another release of the library.
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
target_link_options(_native PRIVATE LINKER:--disable-new-dtags)
target_compile_definitions(_native PRIVATE CLOSERANKS_VERSION="${PROJECT_VERSION}")
if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
  set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)
endif()
install(TARGETS _native LIBRARY DESTINATION .)
add_subdirectory(xla/mpi)
