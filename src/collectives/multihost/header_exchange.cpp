#include <algorithm>
#include <limits>

#include "collectives/algorithms.hpp"
#include "collectives/multihost/inline_payload.hpp"
#include "collectives/multihost/multihost.hpp"
#include "collectives/multihost/partials.hpp"

namespace closeranks::internal {
namespace {

/// The signatures of several ranks, folded into one.
struct Summary {
  void add(const Summary& other) {
    differences |= other.differences | (digest ^ other.digest);
    checksum += other.checksum;
    largest = std::max(largest, other.largest);
    not_inline += other.not_inline;
  }

  std::uint64_t digest;
  std::uint64_t differences = 0;
  std::uint64_t checksum = 0;
  std::uint64_t largest = 0;
  std::uint64_t not_inline = 0;
};

// An inline payload starts with its length, and this one says that there is none.
constexpr std::uint64_t kNoInlinePayload = std::numeric_limits<std::uint64_t>::max();

Summary summarise_host(const Slots& slots) {
  Summary summary{slots.stamp(0)[0]};
  for (int local = 0; local < slots.size(); ++local) {
    const auto [digest, checksum, aux] = slots.stamp(local);
    Reader slot({slots.inbox(local, slots.capacity()), slots.capacity()});
    summary.add({digest, 0, checksum, aux, slot.get<std::uint64_t>() == kNoInlinePayload});
  }
  return summary;
}

std::vector<Region> only_for_root(const CollectiveContext& context, const Region& whole) {
  std::vector<Region> pieces(context.size());
  pieces[context.call().root] = whole;
  return pieces;
}

// A round's result goes out while it is still in the cache, and comes back to memory that has just
// been read.
Task all_reduce_in_rounds(CollectiveContext& context) {
  const Region& input = context.inputs()[0];
  const std::size_t round = tuning::kBytesPerRound * context.size();
  for (std::size_t start = 0; start < input.bytes(); start += round) {
    const std::vector<Region> inputs = split_evenly(input.range(start, round), context.size());
    const std::vector<Region> outputs =
        split_evenly(context.outputs()[0].range(start, round), context.size());
    co_await reduce_scatterv(context, Partials::of(context), inputs, outputs[context.rank()]);
    co_await all_gatherv(context, outputs, context.topology().hosts(), nullptr);
  }
}

Task deal_plainly(CollectiveContext& context, std::size_t largest) {
  context.copy_inputs_that_outputs_reuse();
  const std::vector<Region> outgoing = all_pieces(context, piece_for);
  const std::vector<Region> incoming = all_pieces(context, piece_from);
  const OverlappedWork copy_own = [&] { copy_own_piece(context); };
  co_await all_to_allv(context, outgoing, incoming, largest, copy_own);
}

Task move_large(CollectiveContext& context, std::size_t largest_here) {
  const Region output = context.outputs().empty() ? Region() : context.outputs()[0];
  std::vector<Region> pieces;
  switch (context.call().collective) {
    case Collective::gather:
    case Collective::scatter:
    case Collective::all_to_all:
      co_await deal_plainly(context, largest_here);
      break;
    case Collective::all_reduce:
      co_await all_reduce_in_rounds(context);
      break;
    case Collective::reduce:
      pieces = only_for_root(context, context.inputs()[0]);
      co_await reduce_scatterv(context, Partials::of(context), pieces, output);
      break;
    case Collective::reduce_scatter:
      co_await reduce_scatterv(context, Partials::of(context), context.inputs(), output);
      break;
    case Collective::broadcast:
      pieces = only_for_root(context, output);
      copy_own_piece(context);
      co_await all_gatherv(context, pieces, broadcast_fan_out(context), nullptr);
      break;
    case Collective::all_gather:
    case Collective::split:
    case Collective::agree:
    case Collective::grow:
    case Collective::rebalance:
      copy_own_piece(context);
      co_await all_gatherv(context, context.outputs(), context.topology().hosts(), nullptr);
      break;
    case Collective::barrier:
    case Collective::init:
    case Collective::dispatch:
    case Collective::combine:
      break;
  }
}

Task run_large(CollectiveContext& context, std::size_t largest_here, std::size_t largest_anywhere) {
  if (context.call().runs_after_check()) {
    co_await run_after_check(context, largest_anywhere);
  } else {
    co_await move_large(context, largest_here);
  }
  // The ranks of a host end together, so one that exits leaves no neighbour waiting on the network.
  context.net().need_everything();
  co_await context.net().arrival();
  co_await context.step();
}

}  // namespace

Task run_across_hosts(CollectiveContext& context) {
  Slots& slots = context.slots();
  if (context.rejected() || context.call().runs_after_check() || !load_inline_payload(context)) {
    std::memcpy(slots.outbox(slots.capacity()), &kNoInlinePayload, sizeof kNoInlinePayload);
  }
  co_await context.step();

  const Summary here = summarise_host(slots);
  Bytes blob;
  if (slots.rank() == 0) {
    put(blob, here);
    if (here.differences == 0 && here.not_inline == 0) pack_inline_payloads(context, blob);
  }
  HostBlobs blobs;
  co_await all_gather_by_host(context, blob, blobs);

  Summary all{Reader(blobs.by_host[0]).get<Summary>().digest};
  for (ByteSpan& of_host : blobs.by_host) {
    Reader reader(of_host);
    all.add(reader.get<Summary>());
    of_host = reader.rest();
  }
  // Whatever a peer claims, a barrier has no data for a large call's algorithm to work on.
  const bool bare = context.call().traits().input == Form::none && !context.call().custom;
  if (context.rejected() || all.differences != 0 || all.checksum != 0) {
    co_await report_mismatch(context);
  } else if (bare || (all.not_inline == 0 && !context.call().runs_after_check())) {
    unload_inline_payloads(context, blobs.by_host);
  } else {
    co_await run_large(context, here.largest, all.largest);
  }
}

}  // namespace closeranks::internal
