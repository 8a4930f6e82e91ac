# An executable of its own, since it replaces operator new and wraps the library's system calls.
add_executable(closeranks_shortage_tests injection.cpp shortage_test.cpp ../cpp/ranks.cpp)
target_include_directories(closeranks_shortage_tests PRIVATE ../cpp)
target_link_libraries(closeranks_shortage_tests PRIVATE closeranks_internals GTest::gtest_main)
target_compile_options(closeranks_shortage_tests PRIVATE
  -Og $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
foreach(name accept4 epoll_create1 eventfd memfd_create mmap recvmsg socket socketpair
             _ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE)
  target_link_options(closeranks_shortage_tests PRIVATE LINKER:--wrap=${name})
endforeach()
gtest_discover_tests(closeranks_shortage_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 240)
