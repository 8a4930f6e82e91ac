include(numerics.cmake)
if(with_single_threaded_tests)
  gtest_discover_tests(closeranks_numerics_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
else()
  set_target_properties(closeranks_numerics_tests PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${numerics_tests})
add_executable(closeranks_tests ${sources})
target_link_libraries(closeranks_tests PRIVATE closeranks_internals GTest::gtest_main)
# Optimising the tests themselves would only cost compile time. At this level GCC cannot tell
# what has been initialised.
target_compile_options(closeranks_tests PRIVATE -Og $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
  target_precompile_headers(closeranks_tests PRIVATE <gtest/gtest.h> <algorithm> <chrono> <random>
                            <thread> <closeranks/closeranks.hpp>)
endif()
gtest_discover_tests(closeranks_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

add_executable(all_reduce_example ${PROJECT_SOURCE_DIR}/examples/all_reduce.cpp)
target_link_libraries(all_reduce_example PRIVATE closeranks)
add_executable(all_reduce_c_example ${PROJECT_SOURCE_DIR}/examples/all_reduce.c)
target_link_libraries(all_reduce_c_example PRIVATE closeranks::shared)

if(NOT CLOSERANKS_SANITIZE)
  add_test(NAME Package.IsFoundAndLinks
           COMMAND ${PROJECT_SOURCE_DIR}/tests/package/check.sh
                   ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER} ${CMAKE_C_COMPILER})
  set_tests_properties(Package.IsFoundAndLinks PROPERTIES TIMEOUT 240)
endif()

# The suites that use a communicator are the transports' conformance suite.
set(conformance "*/Collectives.*:Reproducibility.*:Progress.*:Split.*:Threads.*:Messages.*")
string(APPEND conformance ":PackedCalls.*:ExpertCalls.*:Mismatches.*:Faults.*:Recovery.*")
set(transports tcp)
get_target_property(definitions closeranks_internals INTERFACE_COMPILE_DEFINITIONS)
if(CLOSERANKS_HAS_UCX IN_LIST definitions)
  list(APPEND transports ucx)
endif()
foreach(transport IN LISTS transports)
  add_test(NAME Conformance.${transport} COMMAND closeranks_tests --gtest_filter=${conformance})
  set_tests_properties(Conformance.${transport} PROPERTIES TIMEOUT 400
    ENVIRONMENT "CLOSERANKS_TRANSPORT=${transport};UCX_TLS=tcp;UCX_NET_DEVICES=lo")
endforeach()
