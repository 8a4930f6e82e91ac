add_executable(closeranks_c_tests checks.c collectives.c failures.c main.c)
set_target_properties(closeranks_c_tests PROPERTIES C_STANDARD 99)
target_compile_options(closeranks_c_tests PRIVATE -pedantic)
target_link_libraries(closeranks_c_tests PRIVATE closeranks::shared)
add_test(NAME CApi.OnFourRanks COMMAND closeranks_c_tests)
set_tests_properties(CApi.OnFourRanks PROPERTIES TIMEOUT 120)

add_executable(closeranks_c_embedding checks.c embedding.c)
target_link_libraries(closeranks_c_embedding PRIVATE closeranks::shared Threads::Threads)
add_test(NAME CApi.EmbedsOnOneHost COMMAND closeranks_c_embedding)
add_test(NAME CApi.EmbedsAcrossNamespaces COMMAND closeranks_c_embedding namespaces)
set_tests_properties(CApi.EmbedsOnOneHost CApi.EmbedsAcrossNamespaces
  PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77)
