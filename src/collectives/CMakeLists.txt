target_sources(closeranks PRIVATE
  exchange.cpp mismatch.cpp movement.cpp reductions.cpp signature.cpp validate.cpp)
