#pragma once

#include <cstddef>
#include <span>

#include "base/settings.hpp"
#include "closeranks/types.hpp"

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

/// Reduces part of the tree on one host and the rest on another, with the bits of a ReduceKernel.
/// The parts given to either method are in rank order and together make exactly one node. No
/// pointer needs any alignment.
class SubtreeReducer {
 public:
  /// `op` must be defined on `dtype`.
  SubtreeReducer(Isa isa, DType dtype, Op op) : isa_(isa), dtype_(dtype), op_(op) {}

  /// Bytes per element in the type that carries partial results.
  std::size_t accumulator_size() const;

  /// Writes the node's `count` accumulators.
  void accumulate(std::span<const Subtree> parts, std::size_t count, std::byte* output) const;

  /// The node is the whole tree. Writes `count` finished elements; `output` may be exactly the data
  /// of a raw part.
  void finish(std::span<const Subtree> parts, std::size_t count, std::byte* output) const;

 private:
  Isa isa_;
  DType dtype_;
  Op op_;
};

}  // namespace closeranks::internal
