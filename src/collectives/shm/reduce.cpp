#include <algorithm>
#include <bit>

#include "collectives/algorithms.hpp"

namespace closeranks::internal {
namespace {

/// A range of the arrays that this rank reduces.
struct Share {
  const Region& input;
  const Region* output;  ///< Null if this rank does not want the result.
  std::size_t offset;
  std::size_t bytes;
};

/// Another rank's part lies position(rank) bytes into its payload of `payload_bytes`. `spare` is
/// free room for the share. If `copy` is not null it gets the result too; it may be `spare`.
template <class Position>
void reduce_share(CollectiveContext& context, const Share& share, std::size_t payload_bytes,
                  const Position& position, std::byte* spare, std::byte* copy) {
  if (share.bytes == 0) return;
  const std::byte** sources = context.sources();
  for (int rank = 0; rank < context.size(); ++rank) {
    sources[rank] = context.slots().inbox(rank, payload_bytes) + position(rank);
    context.factors()[rank] = std::bit_cast<double>(context.aux(rank));
  }
  const CopyEngine& copy_engine = context.copy_engine();
  if (!share.input.contiguous()) copy_engine.stage(share.input, share.offset, share.bytes, spare);
  sources[context.rank()] = share.input.contiguous() ? share.input.at(share.offset) : spare;

  const bool direct =
      share.output != nullptr && share.output->contiguous() && !copy_engine.streams();
  std::byte* packed = copy != nullptr ? copy : spare;
  const std::size_t item_size = first_array(context.call().input).item_size();
  copy_engine.reduce(context.kernel(),
                     {sources, context.size(), share.bytes / item_size,
                      direct ? share.output->at(share.offset) : packed, direct ? copy : nullptr,
                      context.factors()},
                     item_size);
  if (share.output != nullptr && !direct)
    copy_engine.deliver(*share.output, share.offset, share.bytes, packed);
}

/// The width of each of `lanes` equal lanes, such that the last chunk of `bytes` is as full as the
/// first. A short one would leave some ranks idle.
std::size_t even_lane(const Slots& slots, std::size_t bytes, std::size_t lanes) {
  const std::size_t most = lane_width(slots, slots.capacity(), lanes) * lanes;
  const std::size_t shares = (bytes + most - 1) / most * lanes;
  return lane_width(slots, (bytes + shares - 1) / shares, lanes);
}

std::size_t at_start(int /*rank*/) { return 0; }

const Region* output_if_any(const CollectiveContext& context) {
  return context.outputs().empty() ? nullptr : context.outputs().data();
}

Task reduce_in_one_step(CollectiveContext& context) {
  Slots& slots = context.slots();
  const Region& input = context.inputs()[0];
  input.read(0, input.bytes(), slots.outbox(input.bytes()));
  context.save_output(input.bytes());
  co_await context.step();
  if (const Region* output = output_if_any(context)) {
    reduce_share(context, {input, output, 0, input.bytes()}, input.bytes(), at_start,
                 slots.outbox(slots.capacity()), nullptr);
  }
}

// The array goes through in chunks of one lane per rank, and rank r reduces lane r. One step
// carries two things: in the lanes of the others, their raw shares of the next chunk; in the
// rank's own lane, its reduced share of the chunk before.
Task reduce_in_pipeline(CollectiveContext& context) {
  Slots& slots = context.slots();
  const Region& input = context.inputs()[0];
  const Region* output = output_if_any(context);
  const auto ranks = static_cast<std::size_t>(context.size());
  const auto me = static_cast<std::size_t>(context.rank());
  const std::size_t lane = even_lane(slots, input.bytes(), ranks);
  const std::size_t chunk = lane * ranks;

  for (std::size_t start = 0; start < input.bytes() + chunk; start += chunk) {
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const std::size_t offset = start + rank * lane;
      if (rank != me)
        context.copy_engine().stage(input, offset, input.clip(offset, lane),
                                    slots.outbox(chunk) + rank * lane);
    }
    context.save_output(start + chunk);
    co_await context.step();
    const std::size_t own = start + me * lane;
    reduce_share(
        context, {input, output, own, input.clip(own, lane)}, chunk,
        [&](int /*rank*/) { return me * lane; }, slots.outbox(chunk) + me * lane,
        slots.outbox(chunk) + me * lane);
    if (start == 0 || output == nullptr) continue;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      if (rank == me) continue;
      const std::size_t offset = start - chunk + rank * lane;
      context.copy_engine().deliver(*output, offset, output->clip(offset, lane),
                                    slots.inbox(static_cast<int>(rank), chunk) + rank * lane);
    }
  }
}

// Two ranks halve each chunk. A rank overwrites the peer's raw half, in the peer's slot, with the
// result: a cache line then crosses between the cores twice, and not four times.
Task reduce_in_pair(CollectiveContext& context) {
  Slots& slots = context.slots();
  const Region& input = context.inputs()[0];
  const Region* output = output_if_any(context);
  const int peer = 1 - context.rank();
  const std::size_t room = slots.capacity();
  const std::size_t half = even_lane(slots, input.bytes(), 2);
  const std::size_t own = context.rank() * half;
  const std::size_t theirs = peer * half;

  for (std::size_t start = 0; start < input.bytes() + 2 * half; start += 2 * half) {
    context.copy_engine().stage(input, start + theirs, input.clip(start + theirs, half),
                                slots.outbox(room));
    context.save_output(start + 2 * half);
    co_await context.step();
    slots.keep_slots();
    // The next outbox is the slot of the step before, which the peer has now finished with.
    if (start != 0 && output != nullptr) {
      const std::size_t offset = start - 2 * half + theirs;
      context.copy_engine().deliver(*output, offset, output->clip(offset, half),
                                    slots.outbox(room));
    }
    reduce_share(context, {input, output, start + own, input.clip(start + own, half)}, room,
                 at_start, slots.outbox(room), const_cast<std::byte*>(slots.inbox(peer, room)));
  }
}

}  // namespace

Task reduce_array(CollectiveContext& context) {
  if (context.inputs()[0].bytes() <= tuning::one_step_limit(context.size()))
    return reduce_in_one_step(context);
  return context.size() == 2 ? reduce_in_pair(context) : reduce_in_pipeline(context);
}

Task reduce_pieces(CollectiveContext& context) {
  Slots& slots = context.slots();
  const std::vector<Region>& pieces = context.inputs();
  const int me = context.rank();
  std::size_t largest = 0;
  for (const Region& piece : pieces) largest = std::max(largest, piece.bytes());
  const std::size_t lane = lane_width(slots, largest, other_ranks(slots));
  const std::size_t payload = lane * other_ranks(slots);
  const auto position = [&](int rank) { return lane_of(rank, me) * lane; };

  std::size_t offset = 0;
  do {
    stage_pieces(context, offset, lane, lane);
    co_await context.step();
    reduce_share(context,
                 {pieces[me], output_if_any(context), offset, pieces[me].clip(offset, lane)},
                 payload, position, slots.outbox(slots.capacity()), nullptr);
    offset += lane;
  } while (offset < largest);
}

}  // namespace closeranks::internal
