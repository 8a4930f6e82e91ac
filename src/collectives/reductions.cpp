#include <algorithm>
#include <bit>

#include "collectives/algorithms.hpp"

namespace closeranks::internal {
namespace {

// Up to this size every rank reduces the whole array, which takes one step instead of two.
std::size_t one_step_limit(int ranks) { return ranks == 2 ? 8 << 10 : (16 << 10) / ranks + 256; }

/// A range of the arrays that this rank reduces.
struct Share {
  const Region& input;
  const Region* output;  ///< Null if this rank does not want the result.
  std::size_t offset;
  std::size_t bytes;
};

/// The other ranks' parts lie `position` bytes into their payloads of `payload_bytes`. `spare` is
/// free room for the share, and holds the result afterwards if `keep_in_spare`.
void reduce_share(Exchange& exchange, const Share& share, std::size_t payload_bytes,
                  std::size_t position, std::byte* spare, bool keep_in_spare) {
  if (share.bytes == 0) return;
  const std::byte** sources = exchange.sources();
  for (int rank = 0; rank < exchange.size(); ++rank) {
    sources[rank] = exchange.slots().inbox(rank, payload_bytes) + position;
    exchange.factors()[rank] = std::bit_cast<double>(exchange.note(rank));
  }
  if (!share.input.contiguous()) share.input.read(share.offset, share.bytes, spare);
  sources[exchange.rank()] = share.input.contiguous() ? share.input.at(share.offset) : spare;

  const bool direct = share.output != nullptr && share.output->contiguous();
  exchange.kernel()({sources, exchange.size(),
                     share.bytes / first_array(exchange.call().input).item_size(),
                     direct ? share.output->at(share.offset) : spare,
                     direct && keep_in_spare ? spare : nullptr, exchange.factors()});
  if (share.output != nullptr && !direct) share.output->write(share.offset, share.bytes, spare);
}

const Region* output_if_any(const Exchange& exchange) {
  return exchange.outputs().empty() ? nullptr : exchange.outputs().data();
}

Task reduce_in_one_step(Exchange& exchange) {
  Slots& slots = exchange.slots();
  const Region& input = exchange.inputs()[0];
  input.read(0, input.bytes(), slots.outbox(input.bytes()));
  co_await exchange.step();
  if (const Region* output = output_if_any(exchange)) {
    reduce_share(exchange, {input, output, 0, input.bytes()}, input.bytes(), 0,
                 slots.outbox(slots.capacity()), false);
  }
}

// The array goes through in chunks of one lane per rank, and rank r reduces lane r. One step
// carries two things: in the lanes of the others, their raw shares of the next chunk; in the
// rank's own lane, its reduced share of the chunk before.
Task reduce_in_pipeline(Exchange& exchange) {
  Slots& slots = exchange.slots();
  const Region& input = exchange.inputs()[0];
  const Region* output = output_if_any(exchange);
  const auto ranks = static_cast<std::size_t>(exchange.size());
  const auto me = static_cast<std::size_t>(exchange.rank());
  const std::size_t lane = lane_width(slots, (input.bytes() + ranks - 1) / ranks);
  const std::size_t chunk = lane * ranks;

  for (std::size_t start = 0; start < input.bytes() + chunk; start += chunk) {
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const std::size_t offset = start + rank * lane;
      if (rank != me)
        input.read(offset, input.clip(offset, lane), slots.outbox(chunk) + rank * lane);
    }
    co_await exchange.step();
    const std::size_t own = start + me * lane;
    reduce_share(exchange, {input, output, own, input.clip(own, lane)}, chunk, me * lane,
                 slots.outbox(chunk) + me * lane, true);
    if (start == 0 || output == nullptr) continue;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      if (rank == me) continue;
      const std::size_t offset = start - chunk + rank * lane;
      output->write(offset, output->clip(offset, lane),
                    slots.inbox(static_cast<int>(rank), chunk) + rank * lane);
    }
  }
}

}  // namespace

Task reduce_array(Exchange& exchange) {
  const bool small = exchange.inputs()[0].bytes() <= one_step_limit(exchange.size());
  return small ? reduce_in_one_step(exchange) : reduce_in_pipeline(exchange);
}

Task reduce_pieces(Exchange& exchange) {
  Slots& slots = exchange.slots();
  const std::vector<Region>& pieces = exchange.inputs();
  const auto me = static_cast<std::size_t>(exchange.rank());
  std::size_t largest = 0;
  for (const Region& piece : pieces) largest = std::max(largest, piece.bytes());
  const std::size_t lane = lane_width(slots, largest);
  const std::size_t payload = lane * pieces.size();

  std::size_t offset = 0;
  do {
    for (std::size_t rank = 0; rank < pieces.size(); ++rank) {
      if (rank == me) continue;
      pieces[rank].read(offset, pieces[rank].clip(offset, lane),
                        slots.outbox(payload) + rank * lane);
    }
    co_await exchange.step();
    reduce_share(exchange,
                 {pieces[me], output_if_any(exchange), offset, pieces[me].clip(offset, lane)},
                 payload, me * lane, slots.outbox(slots.capacity()), false);
    offset += lane;
  } while (offset < largest);
}

}  // namespace closeranks::internal
