target_sources(closeranks PRIVATE
  channel.cpp dial.cpp flow.cpp frame_reader.cpp frame_writer.cpp greeting.cpp handshake.cpp
  link.cpp network.cpp)
