#pragma once

#include <bit>
#include <cstddef>

namespace closeranks::internal {

/// The values of one node of the reduction tree: the ranks [first, first + count).
struct Subtree {
  int first;
  int count;
  /// Whether `data` is one rank's input as it passed it. If not, it holds accumulators.
  bool raw;
  const std::byte* data;
  double factor = 1.0;  ///< Only Op::premul_sum reads it, and only of a raw subtree.
};

/// How many larger nodes end with a part of `count` ranks that has `ranks_before` ranks before it.
/// These are the carries of a binary counter, which splits each tree at the largest power of two
/// below its size. The last part also ends whatever nodes are still open after these.
inline int nodes_completed(unsigned ranks_before, unsigned count) {
  return std::countr_one(ranks_before >> std::countr_zero(count));
}

}  // namespace closeranks::internal
