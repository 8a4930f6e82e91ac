target_sources(closeranks PRIVATE
  channel.cpp dial.cpp flow.cpp frame_reader.cpp frame_writer.cpp greeting.cpp handshake.cpp
  inquest.cpp link.cpp network.cpp)
