#pragma once

#include <cstddef>
#include <span>

#include "numerics/reduce.hpp"
#include "numerics/tree.hpp"

namespace closeranks::internal {

constexpr std::size_t kMaxGroupBytes = 64;

/// A reduction as separate passes over whole groups of elements. Accumulators lie in element order
/// whatever the instruction set. Each pass needs no alignment and reads a group before it writes
/// it.
struct Stages {
  std::size_t item_bytes;
  std::size_t packed_group_bytes;
  std::size_t wide_group_bytes;
  std::size_t widening;  ///< How many times larger an accumulator is than an element.

  /// Null if the elements are their own accumulators.
  void (*widen)(const std::byte* packed, std::byte* wide, std::size_t groups);
  /// Null unless each source has a factor.
  void (*scale)(const std::byte* wide, double factor, std::byte* scaled, std::size_t groups);
  void (*combine)(const std::byte* left, const std::byte* right, std::byte* combined,
                  std::size_t groups);
  /// Null unless the result is an average.
  void (*divide)(const std::byte* wide, int divisor, std::byte* divided, std::size_t groups);
  void (*narrow)(const std::byte* wide, std::byte* packed, std::size_t groups);
};

struct SubtreeArgs {
  std::span<const Subtree> parts;  ///< In rank order; together they make one node.
  std::size_t count;               ///< Elements per part.
  std::byte* output;
  bool finish;  ///< Whether `output` gets finished elements rather than accumulators.
};

/// Walks the pairwise tree for any number of sources, on blocks that stay in the L1 cache.
void reduce_in_stages(const Stages& stages, const ReduceArgs& args);
void reduce_in_stages(const Stages& stages, const SubtreeArgs& args);

}  // namespace closeranks::internal
