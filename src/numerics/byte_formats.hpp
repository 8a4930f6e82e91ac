#pragma once

#include <cstdint>

#include "numerics/lanes.hpp"

// The 8-bit formats, with each code in the low byte of a 16-bit lane. `encode` rounds to nearest
// and does not saturate; it needs the default floating-point mode, and NaNs that are quiet.
// `decode` is exact. `spacing_exponent` gives log2 of the gap between the values in a binade.
namespace closeranks::internal::CLOSERANKS_KERNELS {

constexpr std::int32_t kMagnitudeMask = 0x7fffffff;
constexpr std::int32_t kInfinityBits = 0x7f800000;

inline Ints magnitude_bits(Floats values) { return bits_as<Ints>(values) & kMagnitudeMask; }

/// What e4m3 and e5m2 share.
template <int kMantissa, int kLowest, int kBeyond>
class Float8 {
 public:
  static constexpr int kMantissaBits = kMantissa;
  static constexpr int kMinExponent = kLowest;
  /// What the code after the largest finite one would stand for.
  static constexpr int kOverflow = kBeyond;
  static constexpr bool kHasNan = true;

  static Ints spacing_exponent(Ints exponent) {
    return greater(exponent, Ints{} + kMinExponent) - kMantissaBits;
  }

 protected:
  /// Gives NaN the code of an overflow.
  static Shorts round_to_even(const FloatPair& values) {
    const Shorts sign = (high_halves(values) >> 8) & 0x80;
    return sign | low_halves(round_magnitude(values.first), round_magnitude(values.second));
  }

 private:
  /// Only the low half of each lane counts.
  static Ints round_magnitude(Floats values) {
    constexpr int kDroppedBits = 23 - kMantissaBits;
    constexpr int kSmallestNormal = (127 + kMinExponent) << 23;
    const Ints magnitude =
        lesser(magnitude_bits(values), Ints{} + bits_as<std::int32_t>(float{kOverflow}));
    const Ints binade = greater(magnitude & kInfinityBits, Ints{} + kSmallestNormal);
    // The last place of this number is the format's spacing, so adding it does the rounding.
    const auto aligner = bits_as<Floats>(binade + (kDroppedBits << 23));
    const auto steps = bits_as<Ints>(bits_as<Floats>(magnitude) + aligner);
    return steps + ((binade - kSmallestNormal) >> kDroppedBits);
  }
};

struct E4m3 : Float8<3, -6, 480> {
  static constexpr bool kHasInfinity = false;
  static constexpr float kLargest = 448;
  static constexpr float kTarget = kLargest;

  static Shorts encode(const FloatPair& values) { return round_to_even(values); }

  static FloatPair decode(Shorts codes) {
    // In fp16's fields, subnormals included, a code stands for 1/256 of its value.
    const Shorts magnitude = codes & 0x7f;
    const Shorts half = magnitude == 0x7f ? Shorts{} + 0x7e00 : magnitude << 7;
    const FloatPair small = from_float16(half | (codes & 0x80) << 8);
    return {small.first * 256, small.second * 256};
  }
};

struct E5m2 : Float8<2, -14, 65536> {
  static constexpr bool kHasInfinity = true;
  static constexpr float kLargest = 57344;
  static constexpr float kTarget = kLargest;

  static Shorts encode(const FloatPair& values) {
    const Shorts is_nan = (high_halves(values) & 0x7fff) > 0x7f80;
    return round_to_even(values) | (is_nan & 2);
  }

  static FloatPair decode(Shorts codes) { return from_float16(codes << 8); }
};

/// A prefix says how the seven bits are shared between an exponent, in sign and magnitude without
/// its leading one, and a mantissa. Ties round away from zero, so the 16 high bits of a float
/// decide its code.
///
///     11 s eee m   |exponent| 8 to 15        001 s mmm   |exponent| 1
///     10 s ee mm   |exponent| 4 to 7         0001  mmm   exponent 0
///     01 s e mmm   |exponent| 2 and 3        0000  eee   2^(eee - 23), or zero
class HiFloat8 {
 public:
  static constexpr bool kHasNan = true;
  static constexpr float kLargest = 32768;
  static constexpr float kTarget = 15;

  static Shorts encode(const FloatPair& values) {
    const Shorts bits = high_halves(values);
    const Shorts magnitude = bits & 0x7fff;
    const Shorts clamped =
        lesser(greater(magnitude, Shorts{} + kPower<-22>), Shorts{} + kInfinityAsNumber);
    const Shorts half_step =
        8 + (outside<3>(clamped) & 8) + (outside<7>(clamped) & 16) + ((clamped < kPower<-15>)&32);
    const Shorts code = code_of(clamped + half_step) | ((bits >> 8) & 0x80);
    return magnitude > 0x7f80 ? Shorts{} + kNan : code & (magnitude >= kPower<-23>);
  }

  static FloatPair decode(Shorts codes) {
    const Shorts code = codes & 0x7f;
    const Shorts has_exponent_bits = code >= 0x20;
    Shorts fields = (has_exponent_bits ? (code & 15) + 16 : (code & 7) + ((code >> 1) & 8)) << 4;
    fields += fields & (code >= 0x40);
    fields += fields & (code >= 0x60);
    const Shorts is_small = (code & (has_exponent_bits ? Shorts{} + 16 : Shorts{} + 8)) != 0;
    const Shorts exponent = fields & ~0x7f;
    const Shorts normal = kPower<0> + (is_small ? -exponent : exponent) + (fields & 0x7f);
    Shorts bits = code < 8 ? (kPower<-23> + (code << 7)) & (code != 0) : normal;
    bits = code == kInfinity ? Shorts{} + 0x7f80 : bits;
    return from_high_halves(codes == kNan ? Shorts{} + 0x7fc0 : bits | (codes & 0x80) << 8);
  }

  static Ints spacing_exponent(Ints exponent) {
    const Ints distance = greater(exponent, -exponent);
    // A true comparison is -1.
    const Ints mantissa_bits = 3 + (distance > 3) + (distance > 7) + (distance > 15);
    return greater(exponent, Ints{} - 22) - mantissa_bits;
  }

 private:
  /// The high half of a power of two.
  template <int kExponent>
  static constexpr std::int16_t kPower = (127 + kExponent) << 7;
  static constexpr std::int16_t kInfinityAsNumber = kPower<15> + 0x40;
  static constexpr std::int16_t kInfinity = 0x6f;
  static constexpr std::int16_t kNan = 0x80;

  template <int kExponent>
  static Shorts outside(Shorts magnitude) {
    return (magnitude < kPower<-kExponent>) | (magnitude >= kPower<kExponent + 1>);
  }

  /// Drops the mantissa bits that do not fit.
  static Shorts code_of(Shorts magnitude) {
    const Shorts exponent = (magnitude & ~0x7f) - kPower<0>;
    const Shorts fields = (greater(exponent, -exponent) | (magnitude & 0x7f)) >> 4;
    const Shorts sign_bit = 8 + ((fields >= 16) & 8);
    Shorts code = fields + sign_bit;
    code = fields >= 32 ? (fields >> 1) + 0x30 : code;
    code = fields >= 64 ? (fields >> 2) + 0x50 : code;
    code += sign_bit & (exponent < 0);
    return magnitude < kPower<-15> ? (magnitude - kPower<-23>) >> 7 : code;
  }
};

/// Symmetric, so -128 is not used. `encode` takes only values in range, and NaN, which gives 0.
struct Int8 {
  static constexpr bool kHasNan = false;
  static constexpr float kLargest = 127;
  static constexpr float kTarget = kLargest;

  static Shorts encode(const FloatPair& values) {
    return low_halves(round_to_even(values.first), round_to_even(values.second));
  }

  static FloatPair decode(Shorts codes) {
    const FloatPair shifted = from_high_halves(codes << 8);
    return {from_high_byte(shifted.first), from_high_byte(shifted.second)};
  }

  static Ints spacing_exponent(Ints /*exponent*/) { return Ints{}; }

 private:
  static Floats from_high_byte(Floats bits) {
    return __builtin_convertvector(bits_as<Ints>(bits) >> 24, Floats);
  }

  static Ints round_to_even(Floats values) {
    return bits_as<Ints>(values + 0x1.8p23F) & (magnitude_bits(values) <= kInfinityBits);
  }
};

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
