target_sources(closeranks PRIVATE
  agent_board.cpp agent_protocol.cpp board_store.cpp connecting.cpp conversation.cpp
  directory_board.cpp door.cpp door_directory.cpp door_host.cpp door_network.cpp door_seal.cpp
  entries.cpp job_store.cpp roll_call.cpp served_store.cpp store_server.cpp)
