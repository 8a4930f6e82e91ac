target_sources(closeranks PRIVATE
  array.cpp dtype.cpp handles.cpp patience.cpp region.cpp settings.cpp system.cpp unix_socket.cpp)
