#pragma once

#include <array>
#include <vector>

#include "collectives/context.hpp"
#include "numerics/wire_codec.hpp"

namespace closeranks::internal {

/// Room for one round of some pieces in their encoded form, twice over: one round is encoded or
/// decodeed while the other is on its way.
class EncodedPieces {
 public:
  /// How many bytes it takes for `pieces` that are not empty, of at most `limit` elements each.
  static std::size_t bytes(std::size_t pieces, std::size_t limit) {
    return 2 * pieces * WireCodec::bytes(limit);
  }

  EncodedPieces(const CollectiveContext& context, std::byte* memory, std::size_t bytes);

  /// Returns the room that `round` gets for the codes of `values`, which are by rank.
  std::vector<Region>& lay_out(std::size_t round, std::vector<Region> values);
  std::vector<Region>& encoded(std::size_t round) { return encoded_[round % 2]; }

  void encode(std::size_t round, int rank, const Region& values);
  /// Into the values that the round was laid out for.
  void decode_all(std::size_t round);

 private:
  const DType dtype_;
  const std::size_t item_size_;
  const WireCodec codec_;
  std::array<std::byte*, 2> memory_;
  std::array<std::vector<Region>, 2> values_;
  std::array<std::vector<Region>, 2> encoded_;
  Bytes contiguous_;
};

/// An array with the call's dtype, on a rank with or without an input.
inline const Array& typical_array(const CollectiveContext& context) {
  return first_array(context.inputs().empty() ? context.call().output : context.call().input);
}

}  // namespace closeranks::internal
