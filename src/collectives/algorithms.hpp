#pragma once

#include <cstddef>

#include "base/system.hpp"
#include "collectives/exchange.hpp"
#include "collectives/task.hpp"

namespace closeranks::internal {

// The first four are for a communicator on one host.

/// all_reduce and reduce.
Task reduce_array(Exchange& exchange);
/// reduce_scatter.
Task reduce_pieces(Exchange& exchange);
/// broadcast, all_gather and gather: each rank with an input offers it to all.
Task share_array(Exchange& exchange);
/// scatter and all_to_all: each rank with an input has a piece for each rank.
Task deal_pieces(Exchange& exchange);

/// For a call that runs_after_check(), on any number of hosts.
Task run_after_check(Exchange& exchange, std::uint64_t largest_note);

/// Tells all ranks how they disagree, and throws Mismatch.
Task report_mismatch(Exchange& exchange);

/// Up to this many bytes every rank reduces the whole array, which takes one step instead of two.
inline std::size_t one_step_limit(int ranks) {
  return ranks == 2 ? 2 << 10 : (16 << 10) / ranks + 256;
}

/// A slot that holds something for each rank is cut into equal lanes. This is their width when no
/// piece exceeds `largest` bytes. It is a whole number of elements of any dtype that can be
/// reduced.
inline std::size_t lane_width(const Slots& slots, std::size_t largest) {
  constexpr std::size_t kWidestElement = 16;
  if (largest <= kWidestElement) return kWidestElement;
  const auto ranks = static_cast<std::size_t>(slots.size());
  const std::size_t needed = round_up(largest, kCacheLine);
  if (needed * ranks <= slots.capacity()) return needed;
  return slots.capacity() / ranks / kCacheLine * kCacheLine;
}

}  // namespace closeranks::internal
