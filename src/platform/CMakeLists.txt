target_sources(closeranks PRIVATE identity.cpp)
