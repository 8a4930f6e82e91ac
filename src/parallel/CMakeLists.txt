target_sources(closeranks PRIVATE common_layout.cpp mesh.cpp rank_layout.cpp sharding.cpp)
add_subdirectory(experts)
