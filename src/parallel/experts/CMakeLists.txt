target_sources(closeranks PRIVATE
  balancing.cpp combining.cpp dispatching.cpp expert_layer.cpp experts.cpp failures.cpp
  placement.cpp routing.cpp row_transfer.cpp tables.cpp)
