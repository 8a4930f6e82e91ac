#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "numerics/conversions.hpp"
#include "numerics/vector.hpp"

// Moves between 32-bit lanes and 16-bit ones, of which a register holds twice as many.
namespace closeranks::internal::CLOSERANKS_KERNELS {

using Ints = Vector<std::int32_t>;
using Shorts = Vector<std::int16_t>;

constexpr std::size_t kFloatLanes = kVectorBytes / sizeof(float);
constexpr std::size_t kShortLanes = 2 * kFloatLanes;
/// Which of the two 16-bit lanes in a 32-bit one holds its low bits.
constexpr std::size_t kLowHalf = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 1 : 0;

/// One float for each lane of Shorts.
struct FloatPair {
  Floats first;
  Floats second;
};

template <class V>
inline V lesser(V left, V right) {
  return left < right ? left : right;
}

template <class V>
inline V greater(V left, V right) {
  return left > right ? left : right;
}

/// Lanes kStart, kStart + kStep and so on, of `first` followed by `second`.
template <std::size_t kStart, std::size_t kStep, class V, std::size_t... kLane>
inline auto pick_lanes(V first, V second, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(first, second, (kStart + kStep * kLane)...);
}

/// The low 16 bits of each lane.
inline Shorts low_halves(Ints first, Ints second) {
  return pick_lanes<kLowHalf, 2>(bits_as<Shorts>(first), bits_as<Shorts>(second),
                                 std::make_index_sequence<kShortLanes>());
}

/// The sign, the exponent and seven bits of the mantissa.
inline Shorts high_halves(const FloatPair& values) {
  const Ints first = bits_as<Ints>(values.first) >> 16;
  const Ints second = bits_as<Ints>(values.second) >> 16;
#ifdef CLOSERANKS_KERNELS_AVX2
  const __m256i packed = _mm256_packs_epi32(bits_as<__m256i>(first), bits_as<__m256i>(second));
  return bits_as<Shorts>(_mm256_permute4x64_epi64(packed, 0xd8));
#else
  return low_halves(first, second);
#endif
}

template <std::size_t kStart, std::size_t... kLane>
inline Floats above_zeros(Shorts halves, std::index_sequence<kLane...>) {
  return bits_as<Floats>(__builtin_shufflevector(
      Shorts{}, halves, (kStart + kLane / 2 + (kLane % 2 == kLowHalf ? 0 : kShortLanes))...));
}

/// With low halves of zero, so this widens bfloat16.
inline FloatPair from_high_halves(Shorts halves) {
  constexpr auto kLanes = std::make_index_sequence<kShortLanes>();
  return {above_zeros<0>(halves, kLanes), above_zeros<kFloatLanes>(halves, kLanes)};
}

inline FloatPair from_float16(Shorts bits) {
  constexpr auto kLanes = std::make_index_sequence<kFloatLanes>();
  using Packed = Float16::Packed;
  return {Float16::widen(bits_as<Packed>(pick_lanes<0, 1>(bits, bits, kLanes))),
          Float16::widen(bits_as<Packed>(pick_lanes<kFloatLanes, 1>(bits, bits, kLanes)))};
}

/// One byte into each lane.
inline Shorts load_bytes(const std::byte* from) {
#ifdef CLOSERANKS_KERNELS_AVX2
  // GCC 12 would convert the two halves of the register one by one.
  return bits_as<Shorts>(_mm256_cvtepu8_epi16(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Vector<std::uint8_t, kShortLanes> >(from), Shorts);
#endif
}

/// The low byte of each lane.
inline void store_bytes(std::byte* to, Shorts lanes) {
  store(to, __builtin_convertvector(lanes, Vector<std::uint8_t, kShortLanes>));
}

template <std::size_t kDistance = kFloatLanes / 2>
inline std::int32_t largest_lane(Ints lanes) {
  if constexpr (kDistance == 0) {
    return lanes[0];
  } else {
    const Ints rotated =
        pick_lanes<kDistance, 1>(lanes, lanes, std::make_index_sequence<kFloatLanes>());
    return largest_lane<kDistance / 2>(greater(lanes, rotated));
  }
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
