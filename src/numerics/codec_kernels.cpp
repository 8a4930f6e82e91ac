// The loops that scale, encode and decode. This file is built once per instruction set.

#include "numerics/codec_kernels.hpp"

#include <cstdint>

#include "numerics/byte_formats.hpp"
#include "numerics/conversions.hpp"
#include "numerics/float_mode.hpp"
#include "numerics/lanes.hpp"
#include "numerics/stochastic.hpp"

namespace closeranks::internal::CLOSERANKS_KERNELS {
namespace {

// A loop takes this many values at a time. It chooses the dtype and the options in every step,
// which costs little, and spares the compiler a copy of the loop for each combination.
constexpr std::size_t kStep = kShortLanes;
using Codes = Vector<std::uint8_t, kStep>;

std::size_t value_bytes(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

/// Room for a step that the end of a block cuts short.
class ShortStep {
 public:
  const std::byte* padded(const std::byte* from, std::size_t bytes) {
    __builtin_memset(bytes_, 0, sizeof bytes_);
    __builtin_memcpy(bytes_, from, bytes);
    return bytes_;
  }
  std::byte* data() { return bytes_; }

 private:
  std::byte bytes_[sizeof(FloatPair)];
};

[[gnu::always_inline]] inline FloatPair load_values(DType dtype, const std::byte* from) {
  if (dtype == DType::float32) return {load<Floats>(from), load<Floats>(from + sizeof(Floats))};
  const auto bits = load<Shorts>(from);
  return dtype == DType::bfloat16 ? widen_both<BFloat16>(bits) : widen_both<Float16>(bits);
}

[[gnu::always_inline]] inline void store_values(DType dtype, const FloatPair& values,
                                                std::byte* to) {
  if (dtype == DType::float32) {
    store(to, values.first);
    store(to + sizeof(Floats), values.second);
  } else if (dtype == DType::bfloat16) {
    store(to, BFloat16::narrow(values.first));
    store(to + sizeof(BFloat16::Packed), BFloat16::narrow(values.second));
  } else {
    store(to, Float16::narrow(values.first));
    store(to + sizeof(Float16::Packed), Float16::narrow(values.second));
  }
}

/// Limits to `ceiling` each value whose origin has magnitude bits below `origin_limit`.
Floats saturate(Floats values, float ceiling, Floats origins, std::int32_t origin_limit) {
  const Ints magnitude = magnitude_bits(values);
  const Ints limited = (bits_as<Ints>(values) ^ magnitude) | bits_as<std::int32_t>(ceiling);
  const Ints exceeds =
      (bits_as<Floats>(magnitude) > ceiling) & (magnitude_bits(origins) < origin_limit);
  return exceeds ? bits_as<Floats>(limited) : values;
}

/// The bits of the largest magnitude, ignoring any above `limit`.
[[gnu::always_inline]] inline std::int32_t largest_magnitude(DType dtype, const std::byte* values,
                                                             std::size_t count,
                                                             std::int32_t limit) {
  const std::size_t item = value_bytes(dtype);
  ShortStep tail;
  Ints largest{};
  for (std::size_t at = 0; at < count; at += kStep) {
    const std::byte* from = values + at * item;
    if (count - at < kStep) [[unlikely]] {
      from = tail.padded(from, (count - at) * item);
    }
    const FloatPair step = load_values(dtype, from);
    const Ints first = magnitude_bits(step.first);
    const Ints second = magnitude_bits(step.second);
    largest = greater(largest, greater(first & (first <= limit), second & (second <= limit)));
  }
  return largest_lane(largest);
}

float scale_for(float amax, const ScaleRule& rule) {
  constexpr std::int32_t kSmallestNormal = 1 << 23;
  constexpr std::int32_t kSmallestE8m0 = kSmallestNormal / 2;
  const float scale = amax / rule.target;
  auto bits = bits_as<std::int32_t>(scale);
  // A subnormal scale is so coarse that rounding it down would push amax out of range.
  if (bits < kSmallestNormal && double{scale} * rule.target < amax) ++bits;
  if (!rule.power_of_two) return bits == 0 ? 1 : bits_as<float>(bits);
  return bits_as<float>(bits <= kSmallestE8m0 ? kSmallestE8m0
                                              : (bits + kSmallestNormal - 1) & kInfinityBits);
}

template <bool kHasNan>
float find_scales(const ScaledBlocks& layout, const ScaleRule& rule, const std::byte* values,
                  std::byte* scales) {
  const DefaultFloatMode mode;
  const ScaledBlocks blocks = layout;
  std::int32_t overall = 0;
  for (std::size_t start = 0; start < blocks.count; start += blocks.block_size) {
    const std::size_t count = lesser(blocks.block_size, blocks.count - start);
    const std::byte* block = values + start * value_bytes(blocks.dtype);
    std::int32_t amax = largest_magnitude(blocks.dtype, block, count, kMagnitudeMask);
    const bool all_finite = amax < kInfinityBits;
    if (!all_finite) [[unlikely]] {
      amax = largest_magnitude(blocks.dtype, block, count, kInfinityBits - 1);
    }
    overall = greater(overall, amax);
    const float scale =
        scale_for(rule.assumed_amax != 0 ? rule.assumed_amax : bits_as<float>(amax), rule);
    store(scales, all_finite || kHasNan ? scale : __builtin_nanf(""));
    scales += blocks.scale_stride;
  }
  return bits_as<float>(overall);
}

template <class Format>
void encode(const ScaledBlocks& layout, const CodeRounding& options, const std::byte* values,
            const std::byte* scales, std::byte* codes) {
  const DefaultFloatMode mode;
  // Copies, which the stores below cannot alias.
  const ScaledBlocks blocks = layout;
  const CodeRounding rounding = options;
  const std::size_t item = value_bytes(blocks.dtype);
  const std::int32_t limit = kInfinityBits + (rounding.saturation == Saturation::all ? 1 : 0);
  const IndexedRandom random(rounding.seed);
  ShortStep tail;
  for (std::size_t start = 0, block = 0; start < blocks.count;
       start += blocks.block_size, ++block) {
    const std::size_t count = lesser(blocks.block_size, blocks.count - start);
    const auto scale = load<float>(scales + block * blocks.scale_stride);
    std::byte* const to = codes + block * blocks.code_stride;
    for (std::size_t at = 0; at < count; at += kStep) {
      const bool is_short = count - at < kStep;
      const std::byte* from = values + (start + at) * item;
      if (is_short) [[unlikely]] {
        from = tail.padded(from, (count - at) * item);
      }
      const FloatPair given = load_values(blocks.dtype, from);
      // The reciprocal of a tiny scale would overflow. Dividing also makes every NaN quiet.
      FloatPair step{given.first / scale, given.second / scale};
      if (rounding.saturation != Saturation::none) {
        step = {saturate(step.first, Format::kLargest, given.first, limit),
                saturate(step.second, Format::kLargest, given.second, limit)};
      }
      if (rounding.stochastic) [[unlikely]] {
        const std::size_t index = rounding.first_index + start + at;
        step = {round_stochastically<Format>(step.first, random.uniform(index)),
                round_stochastically<Format>(step.second, random.uniform(index + kFloatLanes))};
      }
      store(is_short ? tail.data() : to + at, __builtin_convertvector(Format::encode(step), Codes));
      if (is_short) [[unlikely]] {
        __builtin_memcpy(to + at, tail.data(), count - at);
      }
    }
  }
}

template <class Format, bool kAdd>
void decode(const ScaledBlocks& layout, float ceiling, const std::byte* codes,
            const std::byte* scales, std::byte* values) {
  const DefaultFloatMode mode;
  const ScaledBlocks blocks = layout;
  const DType dtype = kAdd ? DType::float32 : blocks.dtype;
  const std::size_t item = value_bytes(dtype);
  ShortStep code_tail;
  ShortStep value_tail;
  for (std::size_t start = 0, block = 0; start < blocks.count;
       start += blocks.block_size, ++block) {
    const std::size_t count = lesser(blocks.block_size, blocks.count - start);
    const auto scale = load<float>(scales + block * blocks.scale_stride);
    const bool may_exceed = scale * Format::kLargest > ceiling;
    for (std::size_t at = 0; at < count; at += kStep) {
      const bool is_short = count - at < kStep;
      const std::byte* from = codes + block * blocks.code_stride + at;
      std::byte* const destination = values + (start + at) * item;
      std::byte* to = destination;
      if (is_short) [[unlikely]] {
        from = code_tail.padded(from, count - at);
        to = value_tail.data();
        if constexpr (kAdd) value_tail.padded(destination, (count - at) * item);
      }
      const FloatPair unscaled = Format::decode(__builtin_convertvector(load<Codes>(from), Shorts));
      FloatPair step{unscaled.first * scale, unscaled.second * scale};
      if (may_exceed) [[unlikely]] {
        step = {saturate(step.first, ceiling, unscaled.first, kInfinityBits),
                saturate(step.second, ceiling, unscaled.second, kInfinityBits)};
      }
      if constexpr (kAdd) {
        const FloatPair sums = load_values(dtype, to);
        step = {sums.first + step.first, sums.second + step.second};
      }
      store_values(dtype, step, to);
      if (is_short) [[unlikely]] {
        __builtin_memcpy(destination, to, (count - at) * item);
      }
    }
  }
}

template <class Format>
CodecKernels kernels_for() {
  return {Format::kTarget, find_scales<Format::kHasNan>, encode<Format>, decode<Format, false>,
          decode<Format, true>};
}

}  // namespace

CodecKernels find_codec_kernels(Wire format) {
  switch (format) {
    case Wire::e4m3:
      return kernels_for<E4m3>();
    case Wire::e5m2:
      return kernels_for<E5m2>();
    case Wire::hif8:
      return kernels_for<HiFloat8>();
    case Wire::int8:
      return kernels_for<Int8>();
    case Wire::none:
      break;
  }
  return {};
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
