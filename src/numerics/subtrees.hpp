#pragma once

#include <cstddef>
#include <span>

#include "base/settings.hpp"
#include "closeranks/types.hpp"
#include "numerics/kernels.hpp"
#include "numerics/tree.hpp"

namespace closeranks::internal {

/// Reduces part of the tree on one host and the rest on another, with the bits of a ReduceKernel.
/// The parts given to either method are in rank order and together make exactly one node. No
/// pointer needs any alignment.
class SubtreeReducer {
 public:
  /// `op` must be defined on `dtype`.
  SubtreeReducer(Isa isa, DType dtype, Op op) : kernels_(find_kernels(isa, dtype, op)) {}

  /// Bytes per element in the type that carries partial results.
  std::size_t accumulator_size() const;

  /// Writes the node's `count` accumulators.
  void accumulate(std::span<const Subtree> parts, std::size_t count, std::byte* output) const;

  /// The node is the whole tree. Writes `count` finished elements; `output` may be exactly the data
  /// of a raw part.
  void finish(std::span<const Subtree> parts, std::size_t count, std::byte* output) const;

 private:
  /// Null unless a kernel that takes plain sources gives the right bits.
  ReduceKernel find_fast_path(const SubtreeArgs& args) const;
  void reduce(const SubtreeArgs& args) const;

  Kernels kernels_;
};

}  // namespace closeranks::internal
