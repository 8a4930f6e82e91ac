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
    differences |= other.differences | (common ^ other.common);
    balance += other.balance;
    largest = std::max(largest, other.largest);
    riderless += other.riderless;
  }

  std::uint64_t common;
  std::uint64_t differences = 0;
  std::uint64_t balance = 0;
  std::uint64_t largest = 0;
  std::uint64_t riderless = 0;
};

// A rider starts with its length, and this one says that there is none.
constexpr std::uint64_t kNoRider = std::numeric_limits<std::uint64_t>::max();

Summary summarise_host(const Slots& slots) {
  Summary summary{slots.stamp(0)[0]};
  for (int place = 0; place < slots.size(); ++place) {
    const auto [common, balance, note] = slots.stamp(place);
    Reader slot({slots.inbox(place, slots.capacity()), slots.capacity()});
    summary.add({common, 0, balance, note, slot.get<std::uint64_t>() == kNoRider});
  }
  return summary;
}

std::vector<Region> only_for_root(const Exchange& exchange, const Region& whole) {
  std::vector<Region> pieces(exchange.size());
  pieces[exchange.call().root] = whole;
  return pieces;
}

// A round's result goes out while it is still in the cache, and comes back to memory that has just
// been read.
Task all_reduce_in_rounds(Exchange& exchange) {
  const Region& input = exchange.inputs()[0];
  const std::size_t round = tuning::kBytesPerRound * exchange.size();
  for (std::size_t start = 0; start < input.bytes(); start += round) {
    const std::vector<Region> inputs = cut_evenly(input.range(start, round), exchange.size());
    const std::vector<Region> outputs =
        cut_evenly(exchange.outputs()[0].range(start, round), exchange.size());
    co_await reduce_to_owners(exchange, Partials::of(exchange), inputs, outputs[exchange.rank()]);
    co_await spread_pieces(exchange, outputs, exchange.topology().hosts(), nullptr);
  }
}

Task deal_plainly(Exchange& exchange, std::size_t largest) {
  exchange.copy_inputs_that_outputs_reuse();
  const std::vector<Region> outgoing = all_pieces(exchange, piece_for);
  const std::vector<Region> incoming = all_pieces(exchange, piece_from);
  const Meanwhile copy_own = [&] { copy_own_piece(exchange); };
  co_await deal_to_others(exchange, outgoing, incoming, largest, copy_own);
}

Task move_large(Exchange& exchange, std::size_t largest_here) {
  const Region output = exchange.outputs().empty() ? Region() : exchange.outputs()[0];
  std::vector<Region> pieces;
  switch (exchange.call().collective) {
    case Collective::gather:
    case Collective::scatter:
    case Collective::all_to_all:
      co_await deal_plainly(exchange, largest_here);
      break;
    case Collective::all_reduce:
      co_await all_reduce_in_rounds(exchange);
      break;
    case Collective::reduce:
      pieces = only_for_root(exchange, exchange.inputs()[0]);
      co_await reduce_to_owners(exchange, Partials::of(exchange), pieces, output);
      break;
    case Collective::reduce_scatter:
      co_await reduce_to_owners(exchange, Partials::of(exchange), exchange.inputs(), output);
      break;
    case Collective::broadcast:
      pieces = only_for_root(exchange, output);
      copy_own_piece(exchange);
      co_await spread_pieces(exchange, pieces, broadcast_fan_out(exchange), nullptr);
      break;
    case Collective::all_gather:
    case Collective::split:
    case Collective::agree:
    case Collective::grow:
    case Collective::rebalance:
      copy_own_piece(exchange);
      co_await spread_pieces(exchange, exchange.outputs(), exchange.topology().hosts(), nullptr);
      break;
    case Collective::barrier:
    case Collective::init:
    case Collective::dispatch:
    case Collective::combine:
      break;
  }
}

Task run_large(Exchange& exchange, std::size_t largest_here, std::size_t largest_anywhere) {
  if (exchange.call().runs_after_check()) {
    co_await run_after_check(exchange, largest_anywhere);
  } else {
    co_await move_large(exchange, largest_here);
  }
  // The ranks of a host end together, so one that exits leaves no neighbour waiting on the network.
  exchange.courier().need_everything();
  co_await exchange.courier().arrival();
  co_await exchange.step();
}

}  // namespace

Task run_across_hosts(Exchange& exchange) {
  Slots& slots = exchange.slots();
  if (exchange.rejected() || exchange.call().runs_after_check() || !load_rider(exchange)) {
    std::memcpy(slots.outbox(slots.capacity()), &kNoRider, sizeof kNoRider);
  }
  co_await exchange.step();

  const Summary here = summarise_host(slots);
  Bytes blob;
  if (slots.rank() == 0) {
    put(blob, here);
    if (here.differences == 0 && here.riderless == 0) pack_riders(exchange, blob);
  }
  HostBlobs blobs;
  co_await gather_from_hosts(exchange, blob, blobs);

  Summary all{Reader(blobs.by_host[0]).get<Summary>().common};
  for (ByteSpan& of_host : blobs.by_host) {
    Reader reader(of_host);
    all.add(reader.get<Summary>());
    of_host = reader.rest();
  }
  // Whatever a peer claims, a barrier has no data for a large call's algorithm to work on.
  const bool bare = exchange.call().traits().input == Form::none && !exchange.call().routine;
  if (exchange.rejected() || all.differences != 0 || all.balance != 0) {
    co_await report_mismatch(exchange);
  } else if (bare || (all.riderless == 0 && !exchange.call().runs_after_check())) {
    unload_riders(exchange, blobs.by_host);
  } else {
    co_await run_large(exchange, here.largest, all.largest);
  }
}

}  // namespace closeranks::internal
