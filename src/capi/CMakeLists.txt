target_sources(closeranks PRIVATE c_call.cpp calls.cpp lifecycle.cpp status.cpp)
target_compile_definitions(closeranks PRIVATE CLOSERANKS_VERSION="${PROJECT_VERSION}")
