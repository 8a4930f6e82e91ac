find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(closeranks_tests ${sources})
target_link_libraries(closeranks_tests PRIVATE closeranks_internals GTest::gtest_main)
gtest_discover_tests(closeranks_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
