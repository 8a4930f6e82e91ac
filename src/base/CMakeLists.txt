target_sources(closeranks PRIVATE
  array.cpp copy.cpp crew.cpp deadline.cpp descriptor_limit.cpp dtype.cpp handles.cpp hmac.cpp
  memory_reserve.cpp patience.cpp recycling.cpp region.cpp row_memory.cpp service_thread.cpp
  settings.cpp system.cpp tcp_socket.cpp udp_socket.cpp unix_socket.cpp)
