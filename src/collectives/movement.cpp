#include <algorithm>

#include "collectives/algorithms.hpp"

namespace closeranks::internal {
namespace {

/// Calls visit(source, region) for each part of the output that comes from another rank.
template <class Visit>
void for_each_incoming(const Exchange& exchange, Visit&& visit) {
  const std::vector<Region>& outputs = exchange.outputs();
  const bool from_root = exchange.call().traits().output == Form::array;
  for (int index = 0; index < std::ssize(outputs); ++index) {
    const int source = from_root ? exchange.call().root : index;
    if (source != exchange.rank()) visit(source, outputs[index]);
  }
}

// This comes before the other writes of a step, since one of those may be to the input's memory.
void copy_own_piece(Exchange& exchange, std::size_t offset, std::size_t limit) {
  if (exchange.inputs().empty() || exchange.outputs().empty()) return;
  const auto own = [&](const std::vector<Region>& regions) -> const Region& {
    return regions[regions.size() == 1 ? 0 : exchange.rank()];
  };
  const Region& input = own(exchange.inputs());
  Slots& slots = exchange.slots();
  copy_range(input, own(exchange.outputs()), offset, input.clip(offset, limit),
             slots.outbox(slots.capacity()));
}

}  // namespace

Task share_array(Exchange& exchange) {
  Slots& slots = exchange.slots();
  const std::size_t chunk = slots.capacity();
  const Call& call = exchange.call();
  const bool has_readers = call.collective != Collective::gather || exchange.rank() != call.root;

  std::size_t offset = 0;
  do {
    if (has_readers && !exchange.inputs().empty()) {
      const Region& input = exchange.inputs()[0];
      const std::size_t bytes = input.clip(offset, chunk);
      input.read(offset, bytes, slots.outbox(bytes));
    }
    co_await exchange.step();
    copy_own_piece(exchange, offset, chunk);
    for_each_incoming(exchange, [&](int source, const Region& output) {
      const std::size_t bytes = output.clip(offset, chunk);
      output.write(offset, bytes, slots.inbox(source, bytes));
    });
    offset += chunk;
  } while (offset < exchange.largest_note());
}

// A sender narrows its lanes only if all its pieces fit one step, so offsets agree on all ranks.
Task deal_pieces(Exchange& exchange) {
  Slots& slots = exchange.slots();
  const std::vector<Region>& pieces = exchange.inputs();
  const auto ranks = static_cast<std::size_t>(exchange.size());
  const auto me = static_cast<std::size_t>(exchange.rank());
  const std::size_t widest = lane_width(slots, slots.capacity());
  const std::size_t own_lane = lane_width(slots, exchange.note(exchange.rank()));

  std::size_t offset = 0;
  do {
    for (std::size_t rank = 0; rank < pieces.size(); ++rank) {
      if (rank == me) continue;
      pieces[rank].read(offset, pieces[rank].clip(offset, widest),
                        slots.outbox(own_lane * ranks) + rank * own_lane);
    }
    co_await exchange.step();
    copy_own_piece(exchange, offset, widest);
    for_each_incoming(exchange, [&](int source, const Region& output) {
      const std::size_t lane = lane_width(slots, exchange.note(source));
      output.write(offset, output.clip(offset, widest),
                   slots.inbox(source, lane * ranks) + me * lane);
    });
    offset += widest;
  } while (offset < exchange.largest_note());
}

}  // namespace closeranks::internal
