#pragma once

#include <algorithm>
#include <cstddef>

#include "base/system.hpp"
#include "base/tuning.hpp"
#include "collectives/context.hpp"
#include "collectives/task.hpp"

namespace closeranks::internal {

// The first four are for a communicator on one host.

/// all_reduce and reduce.
Task reduce_array(CollectiveContext& context);
/// reduce_scatter.
Task reduce_pieces(CollectiveContext& context);
/// broadcast, all_gather and gather: each rank with an input offers it to all.
Task share_array(CollectiveContext& context);
/// scatter and all_to_all: each rank with an input has a piece for each rank.
Task deal_pieces(CollectiveContext& context);

/// Puts up to `limit` bytes of each other rank's piece, from `offset` on, into its lane.
void stage_pieces(CollectiveContext& context, std::size_t offset, std::size_t limit,
                  std::size_t lane);

/// For a call that runs_after_check(), on any number of hosts.
Task run_after_check(CollectiveContext& context, std::uint64_t largest_aux);

/// Tells all ranks how they disagree, and throws Mismatch.
Task report_mismatch(CollectiveContext& context);

/// A slot that holds something for several ranks is cut into equal lanes. This is their width when
/// no piece exceeds `largest` bytes. It is a whole number of elements of any dtype that can be
/// reduced.
inline std::size_t lane_width(const Slots& slots, std::size_t largest, std::size_t lanes) {
  constexpr std::size_t kWidestElement = 16;
  if (largest <= kWidestElement) return kWidestElement;
  const std::size_t needed =
      largest <= Slots::kInlineBytes ? Slots::kInlineBytes : round_up(largest, kCacheLine);
  if (needed * lanes <= slots.capacity()) return needed;
  return slots.capacity() / lanes / kCacheLine * kCacheLine;
}

/// A writer needs no lane for itself. Two ranks then use the same lines of the slots they trade.
inline std::size_t other_ranks(const Slots& slots) { return std::max(slots.size() - 1, 1); }
inline std::size_t lane_of(int writer, int reader) { return reader - (reader > writer ? 1 : 0); }

}  // namespace closeranks::internal
