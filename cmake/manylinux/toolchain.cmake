# Builds for manylinux_2_28 with the compiler and the libraries that wheel.mk installs.
cmake_path(SET build NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../build)
set(CMAKE_CXX_COMPILER ${build}/conda/wheel/bin/x86_64-conda-linux-gnu-g++)
set(CLOSERANKS_UCX_INCLUDE_DIR ${build}/manylinux/ucx CACHE PATH "")

# As in Red Hat's gcc-toolset, only what the old C++ library lacks is linked statically. A whole
# static copy would give the library and the Python module separate stacks of exceptions.
set(CMAKE_CXX_STANDARD_LIBRARIES
    "-nostdlib++ ${build}/conda/rhel8/lib/libstdc++.so.6 -l:libstdc++.a -Wl,--exclude-libs,libstdc++.a"
    CACHE STRING "")
