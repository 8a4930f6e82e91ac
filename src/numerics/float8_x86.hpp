#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "closeranks/types.hpp"
#include "numerics/vector.hpp"

namespace closeranks::internal::CLOSERANKS_KERNELS {

/// Gives the codes of `Format::encode` in half the instructions, by rounding in 16-bit lanes and
/// putting the lanes in order only once, as bytes. `Format` is E4m3 or E5m2.
template <class Format>
class Float8X86Encoder {
 public:
  static constexpr std::size_t kRun = 32;

  /// Encodes `runs` times kRun values, each divided by `scale`.
  [[gnu::always_inline]] static void encode(DType dtype, const std::byte* values, std::size_t runs,
                                            float scale, std::byte* codes) {
    const auto float32 = [&](std::size_t at) { return load<__m256>(values + 4 * at); };
    const auto float16 = [&](std::size_t at) {
      return widen_float16(load<__m128i>(values + 2 * at));
    };
    const auto bfloat16 = [&](std::size_t at) {
      const __m256i low = _mm256_cvtepu16_epi32(load<__m128i>(values + 2 * at));
      return bits_as<__m256>(_mm256_slli_epi32(low, 16));
    };
    const auto scaled = [scale](auto read) {
      return [=](std::size_t at) { return read(at) / scale; };
    };
    if (dtype == DType::float32) {
      scale == 1 ? from_floats(float32, runs, codes) : from_floats(scaled(float32), runs, codes);
    } else if (dtype == DType::float16) {
      scale == 1 ? from_floats(float16, runs, codes) : from_floats(scaled(float16), runs, codes);
    } else {
      scale == 1 ? from_bfloat16(values, runs, codes) : from_floats(scaled(bfloat16), runs, codes);
    }
  }

 private:
  /// Those that round to a subnormal code, and the first normal one.
  static constexpr int kLowBinades = Format::kMantissaBits + 2;
  static constexpr int kBelowLowBinades = (127 + Format::kMinExponent - kLowBinades) << 8;
  static constexpr int kOverflow = __builtin_bit_cast(int, float{Format::kOverflow}) >> 15;

  static __m256i all(int lane) { return _mm256_set1_epi16(static_cast<std::int16_t>(lane)); }

  static __m256 widen_float16(__m128i bits) {
#ifdef CLOSERANKS_KERNELS_AVX512
    return _mm256_maskz_cvtph_ps(0xff, bits);  // The unmasked one needs the flag for F16C.
#else
    return _mm256_cvtph_ps(bits);
#endif
  }

  template <class Read>
  [[gnu::always_inline]] static void from_floats(Read read, std::size_t runs, std::byte* codes) {
    for (std::size_t at = 0; at < runs * kRun; at += kRun) {
      const __m256i packed = codes_of(round_to_odd(read(at), read(at + 8)),
                                      round_to_odd(read(at + 16), read(at + 24)));
      store(codes + at,
            _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
  }

  static void from_bfloat16(const std::byte* values, std::size_t runs, std::byte* codes) {
    for (std::size_t at = 0; at < runs * kRun; at += kRun) {
      const std::byte* from = values + 2 * at;
      const __m256i packed = codes_of(load<__m256i>(from), load<__m256i>(from + sizeof(__m256i)));
      store(codes + at, _mm256_permute4x64_epi64(packed, 0xd8));
    }
  }

  /// To bfloat16, with the last bit set if any were lost, so that a second rounding is right.
  static __m256i round_to_odd(__m256 first, __m256 second) {
    const __m256i low_then_high = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i left = _mm256_shuffle_epi8(bits_as<__m256i>(first), low_then_high);
    const __m256i right = _mm256_shuffle_epi8(bits_as<__m256i>(second), low_then_high);
    return _mm256_unpackhi_epi64(left, right) |
           _mm256_min_epu16(_mm256_unpacklo_epi64(left, right), all(1));
  }

  [[gnu::always_inline]] static __m256i codes_of(__m256i first, __m256i second) {
    // Doubling drops the sign and puts the exponent in the high byte.
    const __m256i left = _mm256_add_epi16(first, first);
    const __m256i right = _mm256_add_epi16(second, second);
    __m256i codes = _mm256_packus_epi16(round_magnitude(left), round_magnitude(right));
    if constexpr (Format::kHasInfinity) {
      // A NaN exceeds Inf by an even number, and its code exceeds Inf's by 2.
      const __m256i excess = _mm256_packus_epi16(_mm256_subs_epu16(left, all(0xff00)),
                                                 _mm256_subs_epu16(right, all(0xff00)));
      codes |= _mm256_min_epu8(excess, all(0x0202));
    }
    return codes | (_mm256_packs_epi16(first, second) & all(0x8080));
  }

  static __m256i round_magnitude(__m256i doubled) {
    const __m256i rebased = _mm256_min_epu16(_mm256_subs_epu16(doubled, all(kBelowLowBinades)),
                                             all(kOverflow - kBelowLowBinades));
    const __m256i binade = _mm256_min_epu8(rebased, all(kLowBinades << 8));
    // The mantissa with its leading one, and above that what is left of the exponent.
    const __m256i digits = _mm256_avg_epu16(_mm256_sub_epi16(rebased, binade), all(0xff));
    // There is no shift by lane, so this multiplies by a power of two. The code is the high byte.
    const __m256i powers = _mm256_set1_epi64x(0x100804020100);
    const __m256i exact =
        _mm256_mullo_epi16(digits, _mm256_shuffle_epi8(powers, _mm256_srli_epi16(binade, 8)));
    // The last step rounds ties up, so those above an even code first lose one.
    const __m256i even_tie = _mm256_cmpeq_epi16(exact & all(0x1ff), all(0x80));
    return _mm256_mulhrs_epi16(_mm256_add_epi16(exact, even_tie), all(0x80));
  }
};

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
