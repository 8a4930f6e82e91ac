#include <algorithm>
#include <bit>

#include "collectives/shm/algorithms.hpp"
#include "collectives/shm/lanes.hpp"

namespace closeranks::internal::shm {
namespace {

/// A range of the arrays that this rank reduces.
struct Shard {
  const Region& input;
  const Region* output;  ///< Null if this rank does not want the result.
  std::size_t offset;
  std::size_t bytes;
};

/// The kernel's arguments for each rank.
struct Operands {
  /// Must come before the first step, as nothing may fail after the last.
  static Operands& of(CollectiveContext& context) {
    auto& operands = context.kept<Operands>();
    operands.sources.resize(context.size());
    operands.factors.resize(context.size());
    return operands;
  }

  std::vector<const std::byte*> sources;
  std::vector<double> factors;
};

/// Another rank's part lies at locate(rank). `spare` is free room for the shard. If `copy` is not
/// null it gets the result too; it may be `spare`.
template <class Locate>
void reduce_shard(CollectiveContext& context, Operands& operands, const Shard& shard,
                  const Locate& locate, std::byte* spare, std::byte* copy) {
  if (shard.bytes == 0) return;
  const std::byte** sources = operands.sources.data();
  for (int rank = 0; rank < context.size(); ++rank) {
    if (rank != context.rank()) sources[rank] = locate(rank);
    operands.factors[rank] = std::bit_cast<double>(context.aux(rank));
  }
  const CopyEngine& copy_engine = context.copy_engine();
  if (!shard.input.contiguous()) copy_engine.stage(shard.input, shard.offset, shard.bytes, spare);
  sources[context.rank()] = shard.input.contiguous() ? shard.input.at(shard.offset) : spare;

  const bool direct =
      shard.output != nullptr && shard.output->contiguous() && !copy_engine.streams();
  std::byte* dense = copy != nullptr ? copy : spare;
  const std::size_t item_size = first_array(context.call().input).item_size();
  copy_engine.reduce(context.validated().kernel,
                     {sources, context.size(), shard.bytes / item_size,
                      direct ? shard.output->at(shard.offset) : dense, direct ? copy : nullptr,
                      operands.factors.data()},
                     item_size);
  if (shard.output != nullptr && !direct)
    copy_engine.deliver(*shard.output, shard.offset, shard.bytes, dense);
}

/// The width of each of `lanes` equal lanes, such that the last chunk of `bytes` is as full as the
/// first. A short one would leave some ranks idle.
std::size_t even_lane(const Slots& slots, std::size_t bytes, std::size_t lanes) {
  const std::size_t most = lane_width(slots, slots.capacity(), lanes) * lanes;
  const std::size_t shards = (bytes + most - 1) / most * lanes;
  return lane_width(slots, (bytes + shards - 1) / shards, lanes);
}

const Region* output_if_any(const CollectiveContext& context) {
  return context.outputs().empty() ? nullptr : context.outputs().data();
}

}  // namespace

Task reduce_one_shot(CollectiveContext& context) {
  Operands& operands = Operands::of(context);
  Slots& slots = context.slots();
  const Region& input = context.inputs()[0];
  input.read(0, input.bytes(), slots.outbox(input.bytes()));
  context.buffers().save_output(input.bytes());
  co_await context.step();
  if (const Region* output = output_if_any(context)) {
    reduce_shard(
        context, operands, {input, output, 0, input.bytes()},
        [&](int rank) { return slots.inbox(rank, input.bytes()); }, slots.outbox(slots.capacity()),
        nullptr);
  }
}

// The array goes through in chunks of one lane per rank, and rank r reduces lane r. One step
// carries two things: in the lanes of the others, their raw shards of the next chunk; in the
// rank's own lane, its reduced shard of the chunk before.
Task reduce_two_shot(CollectiveContext& context) {
  Operands& operands = Operands::of(context);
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
    context.buffers().save_output(start + chunk);
    co_await context.step();
    const std::size_t own = start + me * lane;
    reduce_shard(
        context, operands, {input, output, own, input.clip(own, lane)},
        [&](int rank) { return slots.inbox(rank, chunk) + me * lane; },
        slots.outbox(chunk) + me * lane, slots.outbox(chunk) + me * lane);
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
Task reduce_two_shot_pair(CollectiveContext& context) {
  Operands& operands = Operands::of(context);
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
    context.buffers().save_output(start + 2 * half);
    co_await context.step();
    slots.keep_slots();
    // The next outbox is the slot of the step before, which the peer has now finished with.
    if (start != 0 && output != nullptr) {
      const std::size_t offset = start - 2 * half + theirs;
      context.copy_engine().deliver(*output, offset, output->clip(offset, half),
                                    slots.outbox(room));
    }
    reduce_shard(
        context, operands, {input, output, start + own, input.clip(start + own, half)},
        [&](int rank) { return slots.inbox(rank, room); }, slots.outbox(room),
        const_cast<std::byte*>(slots.inbox(peer, room)));
  }
}

Task reduce_scatter(CollectiveContext& context) {
  Operands& operands = Operands::of(context);
  Slots& slots = context.slots();
  const std::vector<Region>& pieces = context.inputs();
  const Region& own = pieces[context.rank()];
  std::size_t largest = 0;
  for (const Region& piece : pieces) largest = std::max(largest, piece.bytes());
  const Lanes lanes(slots, largest);

  std::size_t offset = 0;
  do {
    lanes.stage(context, pieces, offset, lanes.width());
    co_await context.step();
    reduce_shard(
        context, operands, {own, output_if_any(context), offset, own.clip(offset, lanes.width())},
        [&](int rank) { return lanes.from(rank); }, slots.outbox(slots.capacity()), nullptr);
    offset += lanes.width();
  } while (offset < largest);
}

}  // namespace closeranks::internal::shm
