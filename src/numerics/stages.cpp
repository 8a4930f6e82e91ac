#include "numerics/stages.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

namespace closeranks::internal {
namespace {

// The two kinds of arguments, each seen as a row of subtrees.
int part_count(const ReduceArgs& args) { return args.source_count; }
int part_count(const SubtreeArgs& args) { return static_cast<int>(args.parts.size()); }

Subtree part_at(const ReduceArgs& args, int index) {
  return {.first = index, .count = 1, .raw = true, .data = args.sources[index]};
}
Subtree part_at(const SubtreeArgs& args, int index) { return args.parts[index]; }

double factor_at(const ReduceArgs& args, int index) { return args.factors[index]; }
double factor_at(const SubtreeArgs& args, int index) { return args.parts[index].factor; }

bool finishes(const ReduceArgs& /*args*/) { return true; }
bool finishes(const SubtreeArgs& args) { return args.finish; }

std::byte* copy_of(const ReduceArgs& args) { return args.copy; }
std::byte* copy_of(const SubtreeArgs& /*args*/) { return nullptr; }

template <class Args>
int rank_count(const Args& args) {
  int ranks = 0;
  for (int index = 0; index < part_count(args); ++index) ranks += part_at(args, index).count;
  return ranks;
}

/// Reduces one block of all parts at a time. Finished subtrees wait on a stack for their right
/// siblings. Offsets and sizes are those of raw elements.
template <class Args>
class BlockReducer {
 public:
  BlockReducer(const Stages& stages, const Args& args)
      : stages_(stages),
        args_(args),
        ranks_(rank_count(args)),
        slot_bytes_(slot_bytes_for(ranks_)) {}

  void reduce() {
    const std::size_t bytes = args_.count * stages_.item_bytes;
    std::size_t offset = 0;
    while (bytes - offset >= stages_.packed_group_bytes) {
      const std::size_t groups = std::min((bytes - offset) / stages_.packed_group_bytes,
                                          slot_bytes_ / stages_.wide_group_bytes);
      reduce_groups(offset, groups);
      offset += groups * stages_.packed_group_bytes;
    }
    if (offset < bytes) reduce_tail(offset, bytes - offset);
  }

 private:
  static constexpr std::size_t kScratchBytes = 8192;
  static constexpr std::size_t kMaxSlotBytes = 1024;
  static constexpr int kMaxDepth = std::numeric_limits<int>::digits;

  static std::size_t slot_bytes_for(unsigned ranks) {
    const unsigned depth = std::bit_width(ranks);
    return std::min(kMaxSlotBytes, kScratchBytes / std::bit_ceil(depth));
  }

  std::byte* slot(int level) { return scratch_ + level * slot_bytes_; }

  std::size_t bytes_in(const Subtree& part, std::size_t raw_bytes) const {
    return part.raw ? raw_bytes : raw_bytes * stages_.widening;
  }

  void reduce_groups(std::size_t offset, std::size_t groups) {
    const std::size_t bytes = groups * stages_.packed_group_bytes;
    const std::byte* root = reduce_tree(
        groups, [&](const Subtree& part) { return part.data + bytes_in(part, offset); });
    if (finishes(args_)) {
      finish(root, args_.output + offset, groups);
      write_copy(offset, bytes);
    } else {
      write_accumulators(root, offset, bytes);
    }
  }

  /// Pads less than a group with zeros, so that it runs the same code as the rest.
  void reduce_tail(std::size_t offset, std::size_t bytes) {
    const std::byte* root = reduce_tree(1, [&](const Subtree& part) {
      std::byte* padded = slot(depth_);
      std::memset(padded, 0, kMaxGroupBytes);
      std::memcpy(padded, part.data + bytes_in(part, offset), bytes_in(part, bytes));
      return padded;
    });
    if (finishes(args_)) {
      finish(root, slot(0), 1);
      std::memcpy(args_.output + offset, slot(0), bytes);
      write_copy(offset, bytes);
    } else {
      write_accumulators(root, offset, bytes);
    }
  }

  template <class Fetch>
  const std::byte* reduce_tree(std::size_t groups, Fetch fetch) {
    depth_ = 0;
    int ranks_before = 0;
    for (int index = 0; index < part_count(args_); ++index) {
      const Subtree part = part_at(args_, index);
      const std::byte* values = fetch(part);
      subtrees_[depth_] = part.raw ? to_accumulators(values, index, groups) : values;
      ++depth_;
      for (int nodes = nodes_completed(ranks_before, part.count); nodes > 0; --nodes) {
        merge_top_two(groups);
      }
      ranks_before += part.count;
    }
    while (depth_ > 1) merge_top_two(groups);
    return subtrees_[0];
  }

  const std::byte* to_accumulators(const std::byte* values, int index, std::size_t groups) {
    if (stages_.widen != nullptr) {
      stages_.widen(values, slot(depth_), groups);
      values = slot(depth_);
    }
    if (stages_.scale != nullptr) {
      stages_.scale(values, factor_at(args_, index), slot(depth_), groups);
      values = slot(depth_);
    }
    return values;
  }

  void merge_top_two(std::size_t groups) {
    const int right = --depth_;
    const int left = right - 1;
    stages_.combine(subtrees_[left], subtrees_[right], slot(left), groups);
    subtrees_[left] = slot(left);
  }

  void finish(const std::byte* root, std::byte* packed, std::size_t groups) {
    if (stages_.divide != nullptr) {
      stages_.divide(root, ranks_, slot(0), groups);
      root = slot(0);
    }
    stages_.narrow(root, packed, groups);
  }

  void write_copy(std::size_t offset, std::size_t bytes) {
    if (std::byte* copy = copy_of(args_)) std::memmove(copy + offset, args_.output + offset, bytes);
  }

  void write_accumulators(const std::byte* root, std::size_t offset, std::size_t bytes) {
    std::memmove(args_.output + offset * stages_.widening, root, bytes * stages_.widening);
  }

  alignas(kMaxGroupBytes) std::byte scratch_[kScratchBytes];
  const std::byte* subtrees_[kMaxDepth];  ///< Each in its level's slot, or still in a source.
  const Stages& stages_;
  const Args& args_;
  int ranks_;
  std::size_t slot_bytes_;
  int depth_ = 0;
};

}  // namespace

void reduce_in_stages(const Stages& stages, const ReduceArgs& args) {
  if (args.saved != nullptr) std::memcpy(args.saved, args.output, args.count * stages.item_bytes);
  BlockReducer(stages, args).reduce();
}

void reduce_in_stages(const Stages& stages, const SubtreeArgs& args) {
  BlockReducer(stages, args).reduce();
}

}  // namespace closeranks::internal
