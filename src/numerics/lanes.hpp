#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "numerics/vector.hpp"

// Moves between 32-bit lanes and 16-bit ones, of which a register holds twice as many.
namespace closeranks::internal::CLOSERANKS_KERNELS {

using Ints = Vector<std::int32_t>;
using Shorts = Vector<std::int16_t>;

constexpr std::size_t kFloatLanes = kVectorBytes / sizeof(float);
constexpr std::size_t kShortLanes = 2 * kFloatLanes;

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
  constexpr std::size_t kLow = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 1 : 0;
  return pick_lanes<kLow, 2>(bits_as<Shorts>(first), bits_as<Shorts>(second),
                             std::make_index_sequence<kShortLanes>());
}

/// The sign, the exponent and seven bits of the mantissa.
inline Shorts high_halves(const FloatPair& values) {
  return low_halves(bits_as<Ints>(bits_as<Words>(values.first) >> 16),
                    bits_as<Ints>(bits_as<Words>(values.second) >> 16));
}

/// Takes the lanes for floats in the 16-bit `Format`.
template <class Format>
inline FloatPair widen_both(Shorts bits) {
  constexpr auto kLanes = std::make_index_sequence<kFloatLanes>();
  using Packed = typename Format::Packed;
  return {Format::widen(bits_as<Packed>(pick_lanes<0, 1>(bits, bits, kLanes))),
          Format::widen(bits_as<Packed>(pick_lanes<kFloatLanes, 1>(bits, bits, kLanes)))};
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
