target_sources(closeranks PRIVATE
  courier.cpp exchange.cpp mismatch.cpp movement.cpp reductions.cpp signature.cpp topology.cpp
  coalescing.cpp mover.cpp offering.cpp shortcut.cpp staging.cpp undo.cpp validate.cpp
  hosts/gathering.cpp hosts/moving.cpp hosts/opening.cpp hosts/partials.cpp hosts/reducing.cpp
  hosts/riders.cpp
  wire/packed_pieces.cpp wire/packed_sums.cpp wire/wire.cpp)
