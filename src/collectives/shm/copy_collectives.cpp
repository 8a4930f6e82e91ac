#include <algorithm>

#include "collectives/algorithms.hpp"

namespace closeranks::internal {
namespace {

const Region& own_of(const Exchange& exchange, const std::vector<Region>& regions) {
  return regions[regions.size() == 1 ? 0 : exchange.rank()];
}

/// Writes up to `limit` bytes of each part of the output. Those from another rank lie at
/// locate(source, bytes).
template <class Locate>
void fill_outputs(Exchange& exchange, std::size_t offset, std::size_t limit, const Locate& locate) {
  const std::vector<Region>& outputs = exchange.outputs();
  const Mover& mover = exchange.mover();
  // The rank's own piece comes first, since another write may be to the input's memory.
  if (!exchange.inputs().empty() && !outputs.empty()) {
    const Region& input = own_of(exchange, exchange.inputs());
    const Region& own = own_of(exchange, outputs);
    const std::size_t bytes = input.clip(offset, limit);
    const int peer = 1 - exchange.rank();
    if (outputs.size() == 2 &&
        mover.copy_and_deliver(input, own, outputs[peer], offset, bytes, locate(peer, bytes))) {
      return;
    }
    mover.copy(input, own, offset, bytes, exchange.slots().outbox(exchange.slots().capacity()));
  }
  const bool from_root = exchange.call().traits().output == Form::array;
  for (int index = 0; index < std::ssize(outputs); ++index) {
    const int source = from_root ? exchange.call().root : index;
    if (source == exchange.rank()) continue;
    const std::size_t bytes = outputs[index].clip(offset, limit);
    mover.deliver(outputs[index], offset, bytes, locate(source, bytes));
  }
}

std::size_t shared_per_step(const Exchange& exchange) {
  const std::size_t room = exchange.slots().capacity();
  if (exchange.call().collective != Collective::broadcast) return room;
  return std::min(room, tuning::broadcast_piece(exchange.outputs()[0].bytes(), exchange.size()));
}

}  // namespace

Task share_array(Exchange& exchange) {
  Slots& slots = exchange.slots();
  const Call& call = exchange.call();
  const std::size_t chunk = shared_per_step(exchange);
  const bool has_readers = call.collective != Collective::gather || exchange.rank() != call.root;

  std::size_t offset = 0;
  do {
    if (has_readers && !exchange.inputs().empty()) {
      const Region& input = exchange.inputs()[0];
      const std::size_t bytes = input.clip(offset, chunk);
      if (call.collective == Collective::broadcast && input.contiguous() && bytes != 0) {
        exchange.offering().copy(slots.outbox(bytes), input.at(offset), bytes);
      } else {
        exchange.mover().stage(input, offset, bytes, slots.outbox(bytes));
      }
    }
    co_await exchange.step();
    fill_outputs(exchange, offset, chunk,
                 [&](int source, std::size_t bytes) { return slots.inbox(source, bytes); });
    offset += chunk;
  } while (offset < exchange.largest_note());
}

void stage_pieces(Exchange& exchange, std::size_t offset, std::size_t limit, std::size_t lane) {
  const std::vector<Region>& pieces = exchange.inputs();
  std::byte* outbox = exchange.slots().outbox(lane * other_ranks(exchange.slots()));
  for (int rank = 0; rank < std::ssize(pieces); ++rank) {
    if (rank == exchange.rank()) continue;
    exchange.mover().stage(pieces[rank], offset, pieces[rank].clip(offset, limit),
                           outbox + lane_of(exchange.rank(), rank) * lane);
  }
}

// A sender narrows its lanes only if all its pieces fit one step, so offsets agree on all ranks.
Task deal_pieces(Exchange& exchange) {
  Slots& slots = exchange.slots();
  const std::size_t lanes = other_ranks(slots);
  const int me = exchange.rank();
  const std::size_t widest = lane_width(slots, slots.capacity(), lanes);

  std::size_t offset = 0;
  do {
    stage_pieces(exchange, offset, widest, lane_width(slots, exchange.note(me), lanes));
    co_await exchange.step();
    fill_outputs(exchange, offset, widest, [&](int source, std::size_t /*bytes*/) {
      const std::size_t lane = lane_width(slots, exchange.note(source), lanes);
      return slots.inbox(source, lane * lanes) + lane_of(source, me) * lane;
    });
    offset += widest;
  } while (offset < exchange.largest_note());
}

}  // namespace closeranks::internal
