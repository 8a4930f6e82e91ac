#pragma once

#include <vector>

#include "collectives/context.hpp"
#include "collectives/multihost/partial_format.hpp"
#include "numerics/subtrees.hpp"
#include "numerics/wire_codec.hpp"

namespace closeranks::internal {

/// The partials of a sum with `wire=`. A host adds up its ranks in fp32, and encodes that only if
/// it goes to another host. The owner adds the hosts in fp32, its own first.
class EncodedSums final : public PartialFormat {
 public:
  /// The result is encoded, to be sent on, or else in the call's dtype.
  EncodedSums(CollectiveContext& context, bool encoded_result);

  std::size_t item_size() const override { return item_size_; }
  std::size_t sent_bytes(int /*host*/, std::size_t count) const override {
    return WireCodec::bytes(count);
  }
  std::size_t kept_bytes(std::size_t count) const override { return count * sizeof(float); }
  std::size_t result_bytes(std::size_t count) const override {
    return encoded_result_ ? WireCodec::bytes(count) : count * item_size_;
  }
  bool same_as_input() const override { return false; }
  void make(std::size_t position, const Run& run) override;
  void finish(std::span<const std::byte* const> by_host, std::size_t count,
              const Region& result) override;

 private:
  void add_on_host(std::size_t position, std::size_t count, std::byte* sums);

  CollectiveContext& context_;
  const bool encoded_result_;
  const DType dtype_;
  const std::size_t item_size_;
  const Op op_;
  const WireCodec codec_;
  const SubtreeReducer adder_;
  const SubtreeReducer finisher_;
  std::vector<Subtree> parts_;
  std::vector<float> sums_;
  std::vector<float> finished_;
};

}  // namespace closeranks::internal
