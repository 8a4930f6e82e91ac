target_sources(closeranks PRIVATE doorbell.cpp endpoint.cpp notices.cpp rings.cpp slots.cpp
  tcp_stream.cpp)

add_subdirectory(net)
add_subdirectory(ucx)
