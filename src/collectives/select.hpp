#pragma once

#include <cstddef>

#include "collectives/algorithm.hpp"
#include "collectives/call.hpp"
#include "collectives/topology.hpp"

// The one place that chooses an algorithm. The thresholds are in tuning.hpp.
namespace closeranks::internal {

/// For a valid call that has not taken the fast path. On one host the choice comes before the
/// check. Across hosts it comes after the check, which tells whether all ranks' inputs went inline.
Algorithm select_algorithm(const Call& call, const Topology& topology, bool all_inline);

/// Across hosts: whether `own_bytes` of input go inline with the check, given that the hosts
/// would then exchange `all_bytes`.
bool fits_inline(const Call& call, std::size_t own_bytes, std::size_t all_bytes);

/// Whether the call has only what a PlainCall can hold, as the fast path requires.
inline bool may_take_fast_path(const Call& call) {
  return !call.runs_after_check() && !call.timeout && call.purpose.empty() &&
         is_plain(call.input) && is_plain(call.output);
}

/// On one host: the most bytes that either array of a call on the fast path may have.
std::size_t fast_path_limit(Collective collective, int ranks);

}  // namespace closeranks::internal
