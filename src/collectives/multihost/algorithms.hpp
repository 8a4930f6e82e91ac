#pragma once

#include <functional>
#include <span>
#include <vector>

#include "collectives/context.hpp"
#include "collectives/multihost/partial_format.hpp"

// The algorithms for large calls across hosts, which run after the check. Transfers may still be in
// flight when they end.
namespace closeranks::internal {

// These three work on any regions and any number of hosts. Compressed calls and dispatch use them.

/// Reduces `pieces[r]` of all ranks into the `output` of rank r.
Task reduce_scatterv(CollectiveContext& context, PartialFormat& partials,
                     std::span<const Region> pieces, Region output);

/// Work for the time in which the first bytes are on their way. It may be empty.
using OverlappedWork = std::function<void()>;

/// Fills `pieces[r]` on all ranks from rank r's. A piece crosses to each host once, and each host
/// passes it on to `fan_out` others.
Task all_gatherv(CollectiveContext& context, std::span<const Region> pieces, int fan_out,
                 OverlappedWork overlapped);
inline constexpr int kChainFanOut = 1;
inline constexpr int kTreeFanOut = 2;

/// Moves `outgoing[r]` to each other rank r, and fills `incoming[r]` from rank r. No piece of this
/// host exceeds `largest` bytes.
Task all_to_allv(CollectiveContext& context, std::span<const Region> outgoing,
                 std::span<const Region> incoming, std::size_t largest, OverlappedWork overlapped);

/// The range of an all_reduce's array that each rank owns. In a short array the last are empty.
std::vector<Region> split_evenly(const Region& whole, std::size_t ranks);

// These run those three on the call's own buffers.
namespace multihost {

Task all_reduce(CollectiveContext& context);
/// Also reduce, in which only the root's piece is not empty.
Task reduce_scatter(CollectiveContext& context);
/// Also broadcast, in which only the root's piece is not empty.
Task all_gather(CollectiveContext& context, int fan_out);
/// Also gather and scatter.
Task all_to_all(CollectiveContext& context, std::size_t largest_on_host);

}  // namespace multihost
}  // namespace closeranks::internal
