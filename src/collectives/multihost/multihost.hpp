#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/serialize.hpp"
#include "collectives/context.hpp"
#include "collectives/multihost/partial_format.hpp"
#include "collectives/task.hpp"

// The collectives of a communicator that spans hosts.
namespace closeranks::internal {

/// Any call: the check, which carries a small call's data, and then a large call's algorithm.
Task run_across_hosts(CollectiveContext& context);

/// What each host contributed to all_gather_by_host(), by host.
struct HostBlobs {
  std::vector<Bytes> storage;
  std::vector<ByteSpan> by_host;
};

/// Gives every rank the `own` blob of every host's leader, in a logarithmic number of exchanges.
/// It leaves nothing in flight. `all` starts empty, and may refer to `own`.
Task all_gather_by_host(CollectiveContext& context, ByteSpan own, HostBlobs& all);

/// A barrier without a check.
Task barrier_across_hosts(CollectiveContext& context);

/// One range of the array for each rank. A middling array gets fewer, which saves messages.
std::vector<Region> split_evenly(const Region& whole, std::size_t ranks);

/// Reduces `pieces[r]` of all ranks into the `output` of rank r.
Task reduce_scatterv(CollectiveContext& context, PartialFormat& partials,
                     std::span<const Region> pieces, Region output);

/// Work for the time in which the first bytes are on their way. It may be empty.
using OverlappedWork = std::function<void()>;

/// Fills `pieces[r]` on all ranks from rank r's. A piece crosses to each host once, and each host
/// passes it on to `fan_out` others.
Task all_gatherv(CollectiveContext& context, std::span<const Region> pieces, int fan_out,
                 OverlappedWork overlapped);
int broadcast_fan_out(const CollectiveContext& context);

/// Moves `outgoing[r]` to each other rank r, and fills `incoming[r]` from it. No piece of this host
/// exceeds `largest` bytes. Transfers may be in flight when it ends.
Task all_to_allv(CollectiveContext& context, std::span<const Region> outgoing,
                 std::span<const Region> incoming, std::size_t largest, OverlappedWork overlapped);

/// The part of this rank's input that is for `rank`, and of its output that is from `rank`. Empty
/// if there is none. For the collectives that do not reduce.
Region piece_for(const CollectiveContext& context, int rank);
Region piece_from(const CollectiveContext& context, int rank);
/// Either of those for every rank.
std::vector<Region> all_pieces(const CollectiveContext& context,
                               Region (*piece)(const CollectiveContext&, int));

/// Copies this rank's piece for itself.
void copy_own_piece(CollectiveContext& context);

}  // namespace closeranks::internal
