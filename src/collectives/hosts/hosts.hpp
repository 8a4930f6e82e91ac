#pragma once

#include <span>
#include <vector>

#include "base/wire.hpp"
#include "collectives/exchange.hpp"
#include "collectives/task.hpp"

// The collectives of a communicator that spans hosts.
namespace closeranks::internal {

/// Any call: the check, which carries a small call's data, and then a large call's algorithm.
Task run_across_hosts(Exchange& exchange);

/// What each host contributed to gather_from_hosts(), by host.
struct HostBlobs {
  std::vector<Bytes> storage;
  std::vector<ByteSpan> by_host;
};

/// Gives every rank the `own` blob of every host's leader, in a logarithmic number of exchanges.
/// It leaves nothing in flight. `all` starts empty, and may refer to `own`.
Task gather_from_hosts(Exchange& exchange, ByteSpan own, HostBlobs& all);

/// A barrier without a check.
Task meet_across_hosts(Exchange& exchange);

/// Reduces `pieces[r]` of all ranks into the `output` of rank r.
Task reduce_to_owners(Exchange& exchange, std::span<const Region> pieces, Region output);

/// Fills `pieces[r]` on all ranks from rank r's. A piece crosses to each host once, and each host
/// passes it on to `fan_out` others.
Task spread_pieces(Exchange& exchange, std::span<const Region> pieces, int fan_out);

/// gather, scatter and all_to_all, in which no piece exceeds `largest` bytes.
Task deal_across_hosts(Exchange& exchange, std::size_t largest);

/// The part of this rank's input that is for `rank`, and of its output that is from `rank`. Empty
/// if there is none. For the collectives that do not reduce.
Region piece_for(const Exchange& exchange, int rank);
Region piece_from(const Exchange& exchange, int rank);

/// Copies this rank's piece for itself.
void copy_own_piece(Exchange& exchange);

}  // namespace closeranks::internal
