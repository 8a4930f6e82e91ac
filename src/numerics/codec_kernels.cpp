// The loops that scale, encode and decode. This file is built once per instruction set.

#include "numerics/codec_kernels.hpp"

#include <cstdint>

#include "numerics/byte_formats.hpp"
#include "numerics/conversions.hpp"
#include "numerics/float_mode.hpp"
#include "numerics/lanes.hpp"
#include "numerics/stochastic.hpp"

#if defined(CLOSERANKS_KERNELS_AVX2) || defined(CLOSERANKS_KERNELS_AVX512)
#include "numerics/float8_x86.hpp"
#endif

namespace closeranks::internal::CLOSERANKS_KERNELS {
namespace {

// A loop takes this many values at a time. It chooses the dtype in every step, which costs little
// and spares the compiler a copy of the loop for each. Loops over whole steps call nothing, so that
// their constants stay in registers; what is left of a block goes through a ShortStep.
constexpr std::size_t kStep = kShortLanes;

std::size_t value_bytes(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

/// The few values or codes at the end of a block, padded with zeros.
struct ShortStep {
  ShortStep() = default;
  ShortStep(const std::byte* from, std::size_t size) { __builtin_memcpy(bytes, from, size); }

  std::byte bytes[sizeof(FloatPair)]{};
};

/// Calls visit(block, start, count) for each block.
template <class Visit>
[[gnu::always_inline]] inline void for_each_block(const ScaledBlocks& blocks, Visit visit) {
  for (std::size_t block = 0, start = 0; start < blocks.count;
       ++block, start += blocks.block_size) {
    visit(block, start, lesser(blocks.block_size, blocks.count - start));
  }
}

/// Calls visit(block, index, code_offset, count) for what whole units leave of each block.
template <std::size_t kUnit, class Visit>
void for_each_remainder(const ScaledBlocks& blocks, Visit visit) {
  if (blocks.block_size % kUnit == 0 && blocks.count % kUnit == 0) return;
  for_each_block(blocks, [&](std::size_t block, std::size_t start, std::size_t count) {
    const std::size_t whole = count - count % kUnit;
    if (whole == count) return;
    visit(block, start + whole, block * blocks.code_stride + whole, count - whole);
  });
}

ScaledBlocks one_step(DType dtype) { return {dtype, kStep, kStep, 0, 0}; }

[[gnu::always_inline]] inline FloatPair load_values(DType dtype, const std::byte* from) {
  if (dtype == DType::float32) return {load<Floats>(from), load<Floats>(from + sizeof(Floats))};
  const auto bits = load<Shorts>(from);
  return dtype == DType::bfloat16 ? from_high_halves(bits) : from_float16(bits);
}

/// A NaN's payload must not be in its low half.
Floats round_to_high_half(Floats values) {
  const auto bits = bits_as<Words>(values);
  return bits_as<Floats>(bits + 0x7fff + ((bits >> 16) & 1));
}

[[gnu::always_inline]] inline void store_values(DType dtype, const FloatPair& values,
                                                std::byte* to) {
  if (dtype == DType::float32) {
    store(to, values.first);
    store(to + sizeof(Floats), values.second);
  } else if (dtype == DType::bfloat16) {
    store(to, high_halves({round_to_high_half(values.first), round_to_high_half(values.second)}));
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

/// The bits of the largest magnitude in whole steps, where NaN exceeds Inf.
std::int32_t largest_magnitude(DType dtype, const std::byte* values, std::size_t steps) {
  FloatPair largest;
  if (dtype == DType::float32) {
    Ints first{};
    Ints second{};
    for (std::size_t step = 0; step < steps; ++step) {
      const FloatPair given = load_values(dtype, values + step * sizeof(FloatPair));
      first = greater(first, magnitude_bits(given.first));
      second = greater(second, magnitude_bits(given.second));
    }
    largest = {bits_as<Floats>(first), bits_as<Floats>(second)};
  } else {
    Shorts bits{};
    for (std::size_t step = 0; step < steps; ++step) {
      bits = greater(bits, load<Shorts>(values + step * sizeof(Shorts)) & 0x7fff);
    }
    largest = dtype == DType::bfloat16 ? from_high_halves(bits) : from_float16(bits);
  }
  return largest_lane(greater(bits_as<Ints>(largest.first), bits_as<Ints>(largest.second)));
}

std::int32_t largest_finite_magnitude(DType dtype, const std::byte* values, std::size_t count) {
  const std::size_t item = value_bytes(dtype);
  Ints largest{};
  const auto take = [&](const std::byte* from) {
    const FloatPair given = load_values(dtype, from);
    const Ints first = magnitude_bits(given.first);
    const Ints second = magnitude_bits(given.second);
    largest = greater(largest,
                      greater(first & (first < kInfinityBits), second & (second < kInfinityBits)));
  };
  std::size_t at = 0;
  for (; at + kStep <= count; at += kStep) take(values + at * item);
  take(ShortStep(values + at * item, (count - at) * item).bytes);
  return largest_lane(largest);
}

float scale_for(float amax, const ScaleRule& rule) {
  constexpr std::int32_t kSmallestNormal = 1 << 23;
  constexpr std::int32_t kSmallestE8m0 = kSmallestNormal / 2;
  if (amax == 0 && !rule.e8m0) return 1;
  if (rule.rounding == ScaleRounding::ocp) {
    const auto exponent = [](float value) { return bits_as<std::int32_t>(value) >> 23; };
    const std::int32_t biased = exponent(amax) - exponent(rule.target) + 127;
    return bits_as<float>(biased > 0 ? biased << 23 : kSmallestE8m0);
  }
  const bool power_of_two = rule.rounding == ScaleRounding::up;
  const float scale = amax / rule.target;
  auto bits = bits_as<std::int32_t>(scale);
  constexpr std::int32_t kLargestE8m0 = kInfinityBits - kSmallestNormal;
  if (power_of_two && bits > kLargestE8m0) bits = kLargestE8m0;
  // A subnormal scale is so coarse that rounding it down would push amax out of range.
  if (bits < kSmallestNormal && double{scale} * rule.target < amax) ++bits;
  if (!power_of_two) return bits_as<float>(bits);
  return bits_as<float>(bits <= kSmallestE8m0 ? kSmallestE8m0
                                              : (bits + kSmallestNormal - 1) & kInfinityBits);
}

template <bool kHasNan>
float find_scales(const ScaledBlocks& blocks, const ScaleRule& rule, const std::byte* values,
                  std::byte* scales) {
  const DefaultFloatMode mode;
  const DType dtype = blocks.dtype;
  const std::size_t item = value_bytes(dtype);
  std::int32_t overall = 0;
  for_each_block(blocks, [&](std::size_t block, std::size_t start, std::size_t count) {
    const std::byte* from = values + start * item;
    std::int32_t amax = largest_magnitude(dtype, from, count / kStep);
    if (const std::size_t rest = count % kStep; rest != 0) {
      const ShortStep tail(from + (count - rest) * item, rest * item);
      amax = greater(amax, largest_magnitude(dtype, tail.bytes, 1));
    }
    const bool all_finite = amax < kInfinityBits;
    overall = greater(overall, amax);
    if (!all_finite) amax = largest_finite_magnitude(dtype, from, count);
    const float scale =
        scale_for(rule.assumed_amax != 0 ? rule.assumed_amax : bits_as<float>(amax), rule);
    store(scales + block * blocks.scale_stride, all_finite || kHasNan ? scale : __builtin_nanf(""));
  });
  return bits_as<float>(overall);
}

// This and the next loop take copies of their settings, which their stores cannot alias.
template <class Format, bool kStochastic>
[[gnu::noinline]] void encode_steps(ScaledBlocks blocks, CodeRounding rounding,
                                    const std::byte* values, const std::byte* scales,
                                    std::byte* codes) {
  const std::size_t item = value_bytes(blocks.dtype);
  const std::int32_t limit = kInfinityBits + (rounding.saturation == Saturation::all ? 1 : 0);
  const IndexedRandom random(rounding.seed);
  for_each_block(blocks, [&](std::size_t block, std::size_t start, std::size_t count) {
    const auto scale = load<float>(scales + block * blocks.scale_stride);
    for (std::size_t at = 0; at + kStep <= count; at += kStep) {
      const FloatPair given = load_values(blocks.dtype, values + (start + at) * item);
      // The reciprocal of a tiny scale would overflow. Dividing also makes every NaN quiet.
      FloatPair step{given.first / scale, given.second / scale};
      if (rounding.saturation != Saturation::none) {
        step = {saturate(step.first, Format::kLargest, given.first, limit),
                saturate(step.second, Format::kLargest, given.second, limit)};
      }
      if constexpr (kStochastic) {
        const std::size_t index = rounding.first_index + start + at;
        step = {round_stochastically<Format>(step.first, random.uniform(index)),
                round_stochastically<Format>(step.second, random.uniform(index + kFloatLanes))};
      }
      store_bytes(codes + block * blocks.code_stride + at, Format::encode(step));
    }
  });
}

template <class Format, bool kAdd>
[[gnu::noinline]] void decode_steps(ScaledBlocks blocks, float ceiling, const std::byte* codes,
                                    const std::byte* scales, std::byte* values) {
  const DType dtype = kAdd ? DType::float32 : blocks.dtype;
  const std::size_t item = value_bytes(dtype);
  for_each_block(blocks, [&](std::size_t block, std::size_t start, std::size_t count) {
    auto scale = load<float>(scales + block * blocks.scale_stride);
    if (__builtin_isnan(scale)) scale = __builtin_nanf("");  // For round_to_high_half.
    const bool may_exceed = scale * Format::kLargest > ceiling && scale < __builtin_inff();
    for (std::size_t at = 0; at + kStep <= count; at += kStep) {
      std::byte* const to = values + (start + at) * item;
      const FloatPair unscaled =
          Format::decode(load_bytes(codes + block * blocks.code_stride + at));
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
    }
  });
}

template <class Format>
void encode(const ScaledBlocks& blocks, const CodeRounding& rounding, const std::byte* values,
            const std::byte* scales, std::byte* codes) {
  const DefaultFloatMode mode;
  const auto run = rounding.stochastic ? encode_steps<Format, true> : encode_steps<Format, false>;
  const std::size_t item = value_bytes(blocks.dtype);
  run(blocks, rounding, values, scales, codes);
  for_each_remainder<kStep>(blocks, [&](auto block, auto index, auto code_offset, auto count) {
    CodeRounding from_here = rounding;
    from_here.first_index += index;
    ShortStep encoded;
    run(one_step(blocks.dtype), from_here, ShortStep(values + index * item, count * item).bytes,
        scales + block * blocks.scale_stride, encoded.bytes);
    __builtin_memcpy(codes + code_offset, encoded.bytes, count);
  });
}

template <class Format, bool kAdd>
void decode(const ScaledBlocks& blocks, float ceiling, const std::byte* codes,
            const std::byte* scales, std::byte* values) {
  const DefaultFloatMode mode;
  const std::size_t item = value_bytes(blocks.dtype);
  decode_steps<Format, kAdd>(blocks, ceiling, codes, scales, values);
  for_each_remainder<kStep>(blocks, [&](auto block, auto index, auto code_offset, auto count) {
    ShortStep decoded(values + index * item, kAdd ? count * item : 0);
    decode_steps<Format, kAdd>(one_step(blocks.dtype), ceiling,
                               ShortStep(codes + code_offset, count).bytes,
                               scales + block * blocks.scale_stride, decoded.bytes);
    __builtin_memcpy(values + index * item, decoded.bytes, count * item);
  });
}

#if defined(CLOSERANKS_KERNELS_AVX2) || defined(CLOSERANKS_KERNELS_AVX512)
template <class Format>
[[gnu::noinline]] void encode_runs(ScaledBlocks blocks, const std::byte* values,
                                   const std::byte* scales, std::byte* codes) {
  using Encoder = Float8X86Encoder<Format>;
  const DefaultFloatMode mode;
  for_each_block(blocks, [&](std::size_t block, std::size_t start, std::size_t count) {
    Encoder::encode(blocks.dtype, values + start * value_bytes(blocks.dtype), count / Encoder::kRun,
                    load<float>(scales + block * blocks.scale_stride),
                    codes + block * blocks.code_stride);
  });
}

template <class Format>
void encode_float8(const ScaledBlocks& blocks, const CodeRounding& rounding,
                   const std::byte* values, const std::byte* scales, std::byte* codes) {
  constexpr std::size_t kRun = Float8X86Encoder<Format>::kRun;
  if (rounding.stochastic || rounding.saturation != Saturation::none || blocks.block_size < kRun) {
    return encode<Format>(blocks, rounding, values, scales, codes);
  }
  encode_runs<Format>(blocks, values, scales, codes);
  for_each_remainder<kRun>(blocks, [&](auto block, auto index, auto code_offset, auto count) {
    encode<Format>({blocks.dtype, count, count}, rounding,
                   values + index * value_bytes(blocks.dtype), scales + block * blocks.scale_stride,
                   codes + code_offset);
  });
}
#else
template <class Format>
constexpr auto encode_float8 = encode<Format>;
#endif

template <class Format>
CodecKernels kernels_for(decltype(CodecKernels::encode) encoder = encode<Format>) {
  return {Format::kLargest, Format::kTarget,       find_scales<Format::kHasNan>,
          encoder,          decode<Format, false>, decode<Format, true>};
}

}  // namespace

CodecKernels find_codec_kernels(Wire format) {
  switch (format) {
    case Wire::e4m3:
      return kernels_for<E4m3>(encode_float8<E4m3>);
    case Wire::e5m2:
      return kernels_for<E5m2>(encode_float8<E5m2>);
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
