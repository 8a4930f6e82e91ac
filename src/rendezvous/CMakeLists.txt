target_sources(closeranks PRIVATE
  agent_board.cpp agent_protocol.cpp board_store.cpp connecting.cpp conversation.cpp
  directory_board.cpp entries.cpp job_store.cpp roll_call.cpp served_store.cpp store_server.cpp)
