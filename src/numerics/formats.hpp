#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "numerics/conversions.hpp"
#include "numerics/vector.hpp"

// A format says how a dtype is accumulated. `widen` turns a group of stored elements, a `Packed`,
// into a `Wide` of accumulators, each an `Element`; `narrow` turns it back. The formats of the
// narrow floats are in conversions.hpp.
namespace closeranks::internal::CLOSERANKS_KERNELS {

template <class Format>
constexpr std::size_t kGroupSize = sizeof(typename Format::Wide) / sizeof(typename Format::Element);

/// The stored size of an item with `kParts` numbers in it: two if it is complex.
template <class Format, int kParts = 1>
constexpr std::size_t kItemBytes = kParts * sizeof(typename Format::Packed) / kGroupSize<Format>;

/// A type that is its own accumulator.
template <class T>
struct Native {
  using Element = T;
  using Packed = Vector<T>;
  using Wide = Vector<T>;

  static Wide widen(Packed packed) { return packed; }
  static Packed narrow(Wide values) { return values; }
};

struct Boolean : Native<std::uint8_t> {
  static Wide widen(Packed packed) { return bits_as<Wide>(packed != 0) & 1; }
};

/// Integers with room to sum without overflow. They are scalars because no instruction set divides
/// vectors of integers.
template <class T>
struct Roomy {
  using Element = std::conditional_t<sizeof(T) < 8, std::int64_t, __int128_t>;
  using Packed = T;
  using Wide = Element;

  static Wide widen(Packed packed) { return packed; }
  static Packed narrow(Wide value) { return static_cast<T>(value); }
};

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
