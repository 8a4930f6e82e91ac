#include "numerics/stages.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

namespace closeranks::internal {
namespace {

/// Reduces one block of all sources at a time. Finished subtrees wait on a stack and merge like the
/// carries of a binary counter, which splits each tree at the largest power of two below its size.
class BlockReducer {
 public:
  BlockReducer(const Stages& stages, const ReduceArgs& args)
      : stages_(stages), args_(args), slot_bytes_(slot_bytes_for(args.source_count)) {}

  std::size_t max_groups() const { return slot_bytes_ / stages_.wide_group_bytes; }

  void reduce_groups(std::size_t offset, std::size_t groups) {
    const std::byte* result =
        reduce_tree(groups, [&](int source) { return args_.sources[source] + offset; });
    stages_.narrow(result, args_.output + offset, groups);
    if (args_.copy != nullptr) {
      std::memmove(args_.copy + offset, args_.output + offset, groups * stages_.packed_group_bytes);
    }
  }

  /// Pads less than a group with zeros, so that it runs the same code as the rest.
  void reduce_tail(std::size_t offset, std::size_t bytes) {
    const std::byte* result = reduce_tree(1, [&](int source) {
      std::byte* padded = slot(depth_);
      std::memset(padded, 0, kMaxGroupBytes);
      std::memcpy(padded, args_.sources[source] + offset, bytes);
      return padded;
    });
    stages_.narrow(result, slot(0), 1);
    std::memcpy(args_.output + offset, slot(0), bytes);
    if (args_.copy != nullptr) std::memcpy(args_.copy + offset, slot(0), bytes);
  }

 private:
  static constexpr std::size_t kScratchBytes = 8192;
  static constexpr std::size_t kMaxSlotBytes = 1024;
  static constexpr int kMaxDepth = std::numeric_limits<int>::digits;

  static std::size_t slot_bytes_for(unsigned source_count) {
    const unsigned depth = std::bit_width(source_count);
    return std::min(kMaxSlotBytes, kScratchBytes / std::bit_ceil(depth));
  }

  std::byte* slot(int level) { return scratch_ + level * slot_bytes_; }

  template <class Fetch>
  const std::byte* reduce_tree(std::size_t groups, Fetch fetch) {
    depth_ = 0;
    for (int source = 0; source < args_.source_count; ++source) {
      push(fetch(source), source, groups);
      for (int carries = source; carries % 2 == 1; carries /= 2) merge_top_two(groups);
    }
    while (depth_ > 1) merge_top_two(groups);
    if (stages_.divide == nullptr) return subtrees_[0];
    stages_.divide(subtrees_[0], args_.source_count, slot(0), groups);
    return slot(0);
  }

  void push(const std::byte* values, int source, std::size_t groups) {
    if (stages_.widen != nullptr) {
      stages_.widen(values, slot(depth_), groups);
      values = slot(depth_);
    }
    if (stages_.scale != nullptr) {
      stages_.scale(values, args_.factors[source], slot(depth_), groups);
      values = slot(depth_);
    }
    subtrees_[depth_++] = values;
  }

  void merge_top_two(std::size_t groups) {
    const int right = --depth_;
    const int left = right - 1;
    stages_.combine(subtrees_[left], subtrees_[right], slot(left), groups);
    subtrees_[left] = slot(left);
  }

  alignas(kMaxGroupBytes) std::byte scratch_[kScratchBytes];
  const std::byte* subtrees_[kMaxDepth];  ///< Each in its level's slot, or still in a source.
  const Stages& stages_;
  const ReduceArgs& args_;
  std::size_t slot_bytes_;
  int depth_ = 0;
};

}  // namespace

void reduce_in_stages(const Stages& stages, const ReduceArgs& args) {
  BlockReducer reducer(stages, args);
  const std::size_t bytes = args.count * stages.item_bytes;
  std::size_t offset = 0;
  while (bytes - offset >= stages.packed_group_bytes) {
    const std::size_t groups =
        std::min((bytes - offset) / stages.packed_group_bytes, reducer.max_groups());
    reducer.reduce_groups(offset, groups);
    offset += groups * stages.packed_group_bytes;
  }
  if (offset < bytes) reducer.reduce_tail(offset, bytes - offset);
}

}  // namespace closeranks::internal
