#pragma once

#include <cstddef>
#include <cstdint>

#include "base/settings.hpp"
#include "closeranks/types.hpp"

namespace closeranks::internal {

/// Consecutive values, cut into blocks that each have one fp32 scale: a value is its code times
/// that scale. Only the last block may be short. Nothing needs any alignment.
struct ScaledBlocks {
  DType dtype;  ///< Of the values: float32, bfloat16 or float16.
  std::size_t count;
  std::size_t block_size;
  std::size_t code_stride;   ///< Bytes from one block's codes to the next one's.
  std::size_t scale_stride;  ///< Likewise for scales.
};

/// The last two give a power of two that E8M0 holds.
enum class ScaleRounding : std::uint8_t {
  none,
  up,   ///< No value exceeds the target.
  ocp,  ///< 2^(floor(log2 amax) - floor(log2 target)), under which the largest values may clip.
};

/// A block's scale takes its largest finite magnitude, its amax, to `target`.
struct ScaleRule {
  float target;
  ScaleRounding rounding;
  float assumed_amax;  ///< If not zero, stands in for the block's own.
  bool e8m0 = false;   ///< A block of zeros then gets the smallest scale, and otherwise 1.
};

/// Which values become the format's largest when they exceed it. NaN never does.
enum class Saturation : std::uint8_t { none, finite, all };

struct CodeRounding {
  Saturation saturation;
  bool stochastic;
  /// A value's random number depends on nothing but the seed and its index.
  std::uint64_t seed;
  std::size_t first_index;
};

/// The bits depend on neither the instruction set nor the caller's floating-point mode.
struct CodecKernels {
  float largest;
  /// The largest magnitude that the format holds at its full precision.
  float target;

  /// Returns the largest magnitude of all, Inf and NaN included. int8 has no code for those, so a
  /// block with either gets a scale of NaN.
  float (*find_scales)(const ScaledBlocks&, const ScaleRule&, const std::byte* values,
                       std::byte* scales);
  void (*encode)(const ScaledBlocks&, const CodeRounding&, const std::byte* values,
                 const std::byte* scales, std::byte* codes);
  /// A finite code gives at most `ceiling`, so that rounding up cannot make a value overflow.
  void (*decode)(const ScaledBlocks&, float ceiling, const std::byte* codes,
                 const std::byte* scales, std::byte* values);
  /// The same, added to values that must be float32.
  void (*decode_add)(const ScaledBlocks&, float ceiling, const std::byte* codes,
                     const std::byte* scales, std::byte* values);
};

/// Throws std::invalid_argument for Wire::none, or if `isa` is not supported.
CodecKernels find_codec_kernels(Isa isa, Wire format);

// Each of these is a build of codec_kernels.cpp.
namespace portable {
CodecKernels find_codec_kernels(Wire format);
}
namespace avx2 {
CodecKernels find_codec_kernels(Wire format);
}
namespace avx512 {
CodecKernels find_codec_kernels(Wire format);
}
namespace neon {
CodecKernels find_codec_kernels(Wire format);
}

}  // namespace closeranks::internal
