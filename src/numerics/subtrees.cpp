#include "numerics/subtrees.hpp"

#include <algorithm>

namespace closeranks::internal {
namespace {

/// Whether the parts pair up as they would if each were a single rank.
bool pair_up_like_ranks(std::span<const Subtree> parts) {
  int ranks_before = 0;
  for (unsigned index = 0; index + 1 < parts.size(); ++index) {
    const int count = parts[index].count;
    if (nodes_completed(ranks_before, count) != nodes_completed(index, 1)) return false;
    ranks_before += count;
  }
  return true;
}

}  // namespace

std::size_t SubtreeReducer::accumulator_size() const {
  return kernels_.stages->item_bytes * kernels_.stages->widening;
}

void SubtreeReducer::accumulate(std::span<const Subtree> parts, std::size_t count,
                                std::byte* output) const {
  reduce({.parts = parts, .count = count, .output = output, .finish = false});
}

void SubtreeReducer::finish(std::span<const Subtree> parts, std::size_t count,
                            std::byte* output) const {
  reduce({.parts = parts, .count = count, .output = output, .finish = true});
}

ReduceKernel SubtreeReducer::find_fast_path(const SubtreeArgs& args) const {
  if (args.parts.size() < 2 || args.parts.size() > kMaxFusedSources) return nullptr;
  if (std::ranges::all_of(args.parts, &Subtree::raw)) {
    return args.finish ? kernels_.reduce : kernels_.raw_to_accumulators;
  }
  const bool raw_is_accumulated =
      kernels_.stages->widen == nullptr && kernels_.stages->scale == nullptr;
  if (!raw_is_accumulated && std::ranges::any_of(args.parts, &Subtree::raw)) return nullptr;
  if (!pair_up_like_ranks(args.parts)) return nullptr;
  return args.finish ? kernels_.accumulators_to_result : kernels_.accumulators_to_accumulators;
}

void SubtreeReducer::reduce(const SubtreeArgs& args) const {
  const ReduceKernel kernel = find_fast_path(args);
  if (kernel == nullptr) {
    kernels_.reduce_subtrees(args);
    return;
  }
  const std::byte* sources[kMaxFusedSources];
  double factors[kMaxFusedSources];
  int source_count = 0;
  for (const Subtree& part : args.parts) {
    sources[source_count] = part.data;
    factors[source_count++] = part.factor;
  }
  kernel({.sources = sources,
          .source_count = source_count,
          .count = args.count,
          .output = args.output,
          .copy = nullptr,
          .factors = factors});
}

}  // namespace closeranks::internal
