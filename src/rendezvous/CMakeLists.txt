target_sources(closeranks PRIVATE entries.cpp job_store.cpp roll_call.cpp store_server.cpp)
