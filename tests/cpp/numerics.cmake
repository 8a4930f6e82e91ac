# The tests of the kernels, which need only the first two layers. tests/aarch64 builds them too.
set(numerics_tests codecs_test.cpp numerics_test.cpp same_bits_test.cpp subtrees_test.cpp)
list(TRANSFORM numerics_tests PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
add_executable(closeranks_numerics_tests ${numerics_tests})
target_link_libraries(closeranks_numerics_tests PRIVATE closeranks_internals GTest::gtest_main)
# The oracles round after each operation, and would be slow if not optimised at all.
target_compile_options(closeranks_numerics_tests PRIVATE -O1 -ffp-contract=off)
