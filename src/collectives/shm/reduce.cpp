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
  std::byte* saved = nullptr;  ///< As from Buffers::room_to_save_input().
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
  copy_engine.reduce(
      context.validated().kernel,
      {sources, context.size(), shard.bytes / item_size,
       direct ? shard.output->at(shard.offset) : dense, direct ? copy : nullptr,
       operands.factors.data(), shard.saved == nullptr ? nullptr : shard.saved + shard.offset,
       copy_engine.streams_saved()},
      item_size);
  if (shard.output != nullptr && !direct)
    copy_engine.deliver(*shard.output, shard.offset, shard.bytes, dense);
}

/// The size of a shard, such that the last chunk of `bytes` is as full as the first. A short one
/// would leave some ranks idle.
std::size_t even_shard(const Slots& slots, std::size_t bytes) {
  const std::size_t most = Lanes(slots).width() * slots.size();
  const std::size_t shards = (bytes + most - 1) / most * slots.size();
  return (bytes + shards - 1) / shards;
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

// The array goes through in chunks of one shard for each rank. A rank stages the others' shards in
// its slot, and each of them overwrites its shard there with the result. So a cache line crosses
// between two cores twice, where a slot for results would make it four times.
Task reduce_two_shot(CollectiveContext& context) {
  Operands& operands = Operands::of(context);
  Slots& slots = context.slots();
  const CopyEngine& copy_engine = context.copy_engine();
  const Region& input = context.inputs()[0];
  const Region* output = output_if_any(context);
  const int me = context.rank();
  const Lanes lanes(slots, even_shard(slots, input.bytes()));
  const std::size_t chunk = lanes.width() * context.size();
  const auto for_each_peer = [&](const auto& visit) {
    for (int turn = 1; turn < context.size(); ++turn) visit((me + turn) % context.size());
  };
  const bool to_all = context.call().collective == Collective::all_reduce;
  const int first_reader = to_all ? (me + 1) % context.size() : context.call().root;
  std::byte* const saved = context.buffers().room_to_save_input();

  for (std::size_t start = 0; start < input.bytes() + chunk; start += chunk) {
    for_each_peer([&](int peer) {
      const std::size_t offset = start + peer * lanes.width();
      const std::size_t bytes = input.clip(offset, lanes.width());
      saved == nullptr ? copy_engine.stage(input, offset, bytes, lanes.to(peer))
                       : copy_engine.stage_and_save(input, offset, bytes, lanes.to(peer), saved);
    });
    if (saved == nullptr) context.buffers().save_output(start + chunk);
    co_await context.step();
    slots.keep_slots();
    // The next outbox is the slot of the step before, in which the peers have left their results.
    if (start != 0 && output != nullptr) {
      for_each_peer([&](int peer) {
        const std::size_t offset = start - chunk + peer * lanes.width();
        copy_engine.deliver(*output, offset, output->clip(offset, lanes.width()), lanes.to(peer));
      });
    }
    const std::size_t own = start + me * lanes.width();
    const Shard shard{input, output, own, input.clip(own, lanes.width()), saved};
    const auto lane_of = [&](int peer) { return const_cast<std::byte*>(lanes.from(peer)); };
    std::byte* const result = first_reader == me ? nullptr : lane_of(first_reader);
    reduce_shard(context, operands, shard, lane_of, slots.outbox(slots.capacity()), result);
    if (saved != nullptr) context.buffers().note_input_saved(start + chunk);
    for_each_peer([&](int peer) {
      if (to_all && peer != first_reader)
        copy_engine.stage(Region(result, shard.bytes), 0, shard.bytes, lane_of(peer));
    });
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
