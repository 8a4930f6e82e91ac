#pragma once

#include <cstdint>

#if defined(CLOSERANKS_KERNELS_AVX2) || defined(CLOSERANKS_KERNELS_AVX512)
#include <immintrin.h>
#elif defined(CLOSERANKS_KERNELS_NEON)
#include <arm_neon.h>
#endif

#include "numerics/vector.hpp"

// Conversions between fp32 and the narrower floats. Widening is exact. Narrowing rounds to nearest
// even, keeps subnormals and does not saturate; it needs the default floating-point mode.
namespace closeranks::internal::CLOSERANKS_KERNELS {

/// How a format spends the codes that are not ordinary numbers.
enum class Specials {
  ieee,  ///< The top exponent holds infinity and the NaNs.
  fn,    ///< No infinity; the top magnitude is NaN.
  fnuz,  ///< No infinity; the code of -0 is the only NaN.
};

/// A sign, an exponent and a mantissa, with less range than fp32.
template <class Code, int kMantissaBits, int kBias, Specials kSpecials>
class SmallFloat {
 public:
  using Element = float;
  using Packed = PerFloat<Code>;
  using Wide = Floats;

  static Floats widen(Packed packed) {
    const Ints code = __builtin_convertvector(__builtin_convertvector(packed, Halves), Ints);
    const Ints magnitude = code & kTopMagnitude;
    const Floats subnormal = __builtin_convertvector(magnitude, Floats) * kSmallestSubnormal;
    const Ints normal = (magnitude << kDroppedBits) + kRebias;
    Ints bits = magnitude < (1 << kMantissaBits) ? bits_as<Ints>(subnormal) : normal;
    if constexpr (kSpecials == Specials::ieee) {
      bits |= (magnitude >= kInfinity) & kFloatInfinity;
    } else if constexpr (kSpecials == Specials::fn) {
      bits |= (magnitude == kTopMagnitude) & kFloatNan;
    } else {
      bits |= (code == kSign) & kFloatNan;
    }
    return bits_as<Floats>(bits_as<Words>(bits) | bits_as<Words>(code & kSign) << kSignShift);
  }

  static Packed narrow(Floats values) {
    const Ints absolute = bits_as<Ints>(values) & 0x7fffffff;
    const Ints sign = (bits_as<Ints>(values) >> kSignShift) & kSign;
    const Ints magnitude = round_magnitude(absolute);
    Ints code;
    if constexpr (kSpecials == Specials::ieee) {
      const Ints quiet_bit = (absolute > kFloatInfinity) & (1 << (kMantissaBits - 1));
      code = sign | (magnitude > kInfinity ? Ints{} + kInfinity : magnitude) | quiet_bit;
    } else if constexpr (kSpecials == Specials::fn) {
      code = sign | (magnitude > kTopMagnitude ? Ints{} + kTopMagnitude : magnitude);
    } else {
      code = magnitude > kTopMagnitude ? Ints{} + kSign : (sign & (magnitude != 0)) | magnitude;
    }
    return __builtin_convertvector(__builtin_convertvector(code, Halves), Packed);
  }

 private:
  using Ints = Vector<std::int32_t>;
  // A step between bytes and Ints, which GCC 12 would otherwise convert lane by lane.
  using Halves = PerFloat<std::uint16_t>;

  static constexpr int kSignShift = 32 - 8 * sizeof(Code);
  static constexpr int kSign = 1 << (31 - kSignShift);
  static constexpr int kTopMagnitude = kSign - 1;
  static constexpr int kInfinity = kSign - (1 << kMantissaBits);
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kRebias = (127 - kBias) << 23;
  static constexpr int kFloatInfinity = 0x7f800000;
  static constexpr int kFloatNan = 0x7fc00000;
  static constexpr float kSmallestSubnormal = 1.0F / (1 << (kBias - 1 + kMantissaBits));

  /// As if the exponent had no upper limit, so overflow, infinity and NaN exceed every code.
  static Ints round_magnitude(Ints absolute) {
    // The last place of this number is the smallest subnormal, so adding it does the rounding.
    constexpr float kAligner = kSmallestSubnormal * (1 << 23);
    const Ints subnormal =
        bits_as<Ints>(bits_as<Floats>(absolute) + kAligner) - bits_as<int>(kAligner);
    const auto bits = bits_as<Words>(absolute);
    const Words nudge = ((1 << (kDroppedBits - 1)) - 1) + ((bits >> kDroppedBits) & 1);
    const auto normal = bits_as<Ints>((bits - kRebias + nudge) >> kDroppedBits);
    return absolute < kRebias + (1 << 23) ? subnormal : normal;
  }
};

using Float8E4m3fn = SmallFloat<std::uint8_t, 3, 7, Specials::fn>;
using Float8E4m3fnuz = SmallFloat<std::uint8_t, 3, 8, Specials::fnuz>;
using Float8E5m2 = SmallFloat<std::uint8_t, 2, 15, Specials::ieee>;
using Float8E5m2fnuz = SmallFloat<std::uint8_t, 2, 16, Specials::fnuz>;

#ifdef CLOSERANKS_KERNELS_PORTABLE
using Float16 = SmallFloat<std::uint16_t, 10, 15, Specials::ieee>;
#else
struct Float16 {
  using Element = float;
  using Packed = PerFloat<std::uint16_t>;
  using Wide = Floats;

#if defined(CLOSERANKS_KERNELS_AVX512)
  // The unmasked intrinsics trip GCC 12's -Wmaybe-uninitialized.
  static constexpr __mmask16 kAllLanes = 0xffff;
  static Floats widen(Packed packed) {
    return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(packed));
  }
  static Packed narrow(Floats values) {
    return bits_as<Packed>(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(CLOSERANKS_KERNELS_AVX2)
  static Floats widen(Packed packed) { return _mm256_cvtph_ps(bits_as<__m128i>(packed)); }
  static Packed narrow(Floats values) {
    return bits_as<Packed>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static Floats widen(Packed packed) { return vcvt_f32_f16(bits_as<float16x4_t>(packed)); }
  static Packed narrow(Floats values) { return bits_as<Packed>(vcvt_f16_f32(values)); }
#endif
};
#endif

/// Rounds with integers, because x86's own conversion flushes subnormals.
struct BFloat16 {
  using Element = float;
  using Packed = PerFloat<std::uint16_t>;
  using Wide = Floats;

  static Floats widen(Packed packed) {
    return bits_as<Floats>(__builtin_convertvector(packed, Words) << 16);
  }

  static Packed narrow(Floats values) {
    const auto bits = bits_as<Words>(values);
    const auto is_nan = bits_as<Vector<std::int32_t>>(bits & 0x7fffffff) > 0x7f800000;
    const Words rounded = is_nan ? bits | 0x00400000 : bits + 0x7fff + ((bits >> 16) & 1);
    return __builtin_convertvector(rounded >> 16, Packed);
  }
};

/// A full register of bfloat16 as two of fp32, which takes no shuffles. To narrow, a NaN must have
/// a zero low half, as it has when only bfloat16 values and ordinary numbers went into it.
class BFloat16Pairs {
 public:
  using Element = float;
  using Packed = Words;

  struct Wide {
    Floats low;
    Floats high;

    Wide operator+(const Wide& other) const { return {low + other.low, high + other.high}; }
    Wide operator/(float divisor) const { return {low / divisor, high / divisor}; }
  };

  static Wide widen(Words pairs) {
    return {bits_as<Floats>(pairs << 16), bits_as<Floats>(pairs & 0xffff0000)};
  }

  static Words narrow(const Wide& values) {
    const auto low = bits_as<Words>(values.low);
    const auto high = bits_as<Words>(values.high);
    const Halves kept = join_halves(low >> 16, high);
    const Halves dropped = join_halves(low, high << 16);
    // An odd value turns a tie into more than half. A true comparison is -1.
    const auto rounds_up = bits_as<Vector<std::int16_t>>((dropped | (kept & 1)) ^ 0x8000) > 0;
    return bits_as<Words>(kept - bits_as<Halves>(rounds_up));
  }

 private:
  using Halves = Vector<std::uint16_t>;

  /// The low half of each word in `low` with the high half of that in `high`.
  static Halves join_halves(Words low, Words high) {
#ifdef CLOSERANKS_KERNELS_AVX2
    return bits_as<Halves>(_mm256_blend_epi16(bits_as<__m256i>(low), bits_as<__m256i>(high), 0xaa));
#else
    return bits_as<Halves>((low & 0x0000ffff) | (high & 0xffff0000));
#endif
  }
};

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
