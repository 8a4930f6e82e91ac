#pragma once

#include <cstddef>
#include <cstdint>

#include "numerics/byte_formats.hpp"

namespace closeranks::internal::CLOSERANKS_KERNELS {

/// Random numbers that are a hash of a seed and an index, so that neither the width of a register
/// nor the way an array is cut into calls changes them. They repeat after 2^32 indices.
class IndexedRandom {
 public:
  explicit IndexedRandom(std::uint64_t seed) {
    // SplitMix64, so that consecutive seeds give unrelated streams.
    std::uint64_t key = seed + 0x9e3779b97f4a7c15;
    key = (key ^ (key >> 30)) * 0xbf58476d1ce4e5b9;
    key = (key ^ (key >> 27)) * 0x94d049bb133111eb;
    key ^= key >> 31;
    for (std::uint32_t lane = 0; lane < kFloatLanes; ++lane) {
      offsets_[lane] = static_cast<std::uint32_t>(key) + lane;
    }
    mask_ = static_cast<std::uint32_t>(key >> 32);
  }

  /// In [0, 1), for `index` and those after it.
  Floats uniform(std::size_t index) const {
    const Words bits = mix(mix(offsets_ + static_cast<std::uint32_t>(index)) ^ mask_);
    return __builtin_convertvector(bits_as<Ints>(bits >> 8), Floats) * 0x1p-24F;
  }

 private:
  /// MurmurHash3's finaliser.
  static Words mix(Words bits) {
    bits = (bits ^ (bits >> 16)) * 0x85ebca6b;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35;
    return bits ^ (bits >> 16);
  }

  Words offsets_{};
  std::uint32_t mask_;
};

/// Moves each value to one of its two neighbours in `Format`, so that the mean is the value.
/// Those beyond the largest stay as they are, and overflow only if the nearest code does.
template <class Format>
inline Floats round_stochastically(Floats values, Floats uniform) {
  const Ints in_range = magnitude_bits(values) <= bits_as<std::int32_t>(Format::kLargest);
  const Ints magnitude = magnitude_bits(values) & in_range;
  const Ints exponent = Format::spacing_exponent((magnitude >> 23) - 127);
  const Floats steps = bits_as<Floats>(magnitude) * bits_as<Floats>((127 - exponent) << 23);
  const Ints below = __builtin_convertvector(steps, Ints);
  // A true comparison is -1.
  const Ints chosen = below - (uniform < steps - __builtin_convertvector(below, Floats));
  const Floats rounded =
      __builtin_convertvector(chosen, Floats) * bits_as<Floats>((127 + exponent) << 23);
  return in_range ? bits_as<Floats>(bits_as<Ints>(rounded) | (bits_as<Ints>(values) ^ magnitude))
                  : values;
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
