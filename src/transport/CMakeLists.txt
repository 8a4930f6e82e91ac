target_sources(closeranks PRIVATE doorbell.cpp endpoint.cpp notices.cpp rings.cpp slots.cpp)
