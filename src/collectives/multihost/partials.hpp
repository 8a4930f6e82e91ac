#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collectives/context.hpp"
#include "collectives/multihost/partial_format.hpp"
#include "numerics/subtrees.hpp"

namespace closeranks::internal {

/// What a host sends for a reduction: the values of each of its blocks, one block after another.
/// A block of several ranks is sent as accumulators, so that nothing is rounded twice.
class Partials final : public PartialFormat {
 public:
  /// For the running call. The context keeps it while the dtype and the operator stay the same.
  static Partials& of(CollectiveContext& context);
  explicit Partials(CollectiveContext& context);

  /// Bytes per element, of one host and of all.
  std::size_t width(int host) const { return widths_[host]; }
  std::size_t total_width() const { return total_width_; }

  std::size_t item_size() const override { return item_size_; }
  std::size_t sent_bytes(int host, std::size_t count) const override { return count * width(host); }
  std::size_t kept_bytes(std::size_t count) const override {
    return sent_bytes(topology_.own_host(), count);
  }
  std::size_t result_bytes(std::size_t count) const override { return count * item_size_; }
  bool same_as_input() const override;
  void make(std::size_t position, const Run& run) override;
  void finish(std::span<const std::byte* const> by_host, std::size_t count,
              const Region& result) override {
    finish_from(by_host, 0, count, result);
  }
  /// As finish(), for as many of `total` elements, from `first` on, as `output` holds.
  void finish_from(std::span<const std::byte* const> by_host, std::size_t first, std::size_t total,
                   const Region& output);

 private:
  // Only a rank's own host knows its factor.
  bool raw(const Topology::Block& block) const { return block.count == 1 && !premultiplied_; }
  std::size_t width(const Topology::Block& block) const {
    return raw(block) ? item_size_ : reducer_.accumulator_size();
  }

  CollectiveContext& context_;
  const Topology& topology_;
  DType dtype_;
  Op op_;
  SubtreeReducer reducer_;
  std::size_t item_size_;
  bool premultiplied_;
  std::vector<std::size_t> widths_;
  std::size_t total_width_ = 0;
  std::vector<Subtree> parts_;
  std::vector<std::size_t> offsets_;  ///< By block: the width of its host's earlier blocks.
};

}  // namespace closeranks::internal
