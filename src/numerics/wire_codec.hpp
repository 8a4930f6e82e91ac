#pragma once

#include <cstddef>

#include "base/settings.hpp"
#include "closeranks/types.hpp"
#include "numerics/codec_kernels.hpp"

namespace closeranks::internal {

/// Packs floats into self-contained blocks: an fp32 scale, then up to kBlock codes. Only the last
/// block may be short, so any run of whole blocks can be cut out. No pointer needs any alignment,
/// and input and output must not overlap. The bits depend on neither the instruction set nor the
/// caller's floating-point mode.
///
/// A finite value stays finite in its own dtype. Inf and NaN stay non-finite (e4m3 turns Inf into
/// NaN) and do not affect their neighbours, except that in int8 the whole block becomes NaN.
class WireCodec {
 public:
  static constexpr std::size_t kBlock = 128;

  /// Throws std::invalid_argument for Wire::none.
  WireCodec(Isa isa, Wire wire) : kernels_(find_codec_kernels(isa, wire)) {}

  /// The dtypes that `encode` and `decode` take.
  static constexpr bool takes(DType dtype) {
    return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
  }

  /// The packed size of `count` values.
  static constexpr std::size_t bytes(std::size_t count) {
    return count + (count + kBlock - 1) / kBlock * sizeof(float);
  }

  void encode(DType dtype, const std::byte* values, std::size_t count, std::byte* packed) const;
  void decode(const std::byte* packed, std::size_t count, DType dtype, std::byte* values) const;
  /// Adds to each sum what `decode` gives in float32.
  void decode_add(const std::byte* packed, std::size_t count, float* sums) const;

 private:
  CodecKernels kernels_;
};

}  // namespace closeranks::internal
