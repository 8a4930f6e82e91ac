#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "numerics/vector.hpp"

// The ways to combine two groups of accumulators, lane by lane.
namespace closeranks::internal::CLOSERANKS_KERNELS {

struct Add {
  template <class V>
  static V apply(V left, V right) {
    return left + right;
  }
};

struct Multiply {
  template <class V>
  static V apply(V left, V right) {
    return left * right;
  }
};

struct BitAnd {
  template <class V>
  static V apply(V left, V right) {
    return left & right;
  }
};

struct BitOr {
  template <class V>
  static V apply(V left, V right) {
    return left | right;
  }
};

struct BitXor {
  template <class V>
  static V apply(V left, V right) {
    return left ^ right;
  }
};

struct Min {
  template <class V>
  static V apply(V left, V right) {
    return left < right ? left : right;
  }
};

struct Max {
  template <class V>
  static V apply(V left, V right) {
    return left > right ? left : right;
  }
};

/// Propagates NaN and orders -0 below +0.
struct FloatMin {
  template <class V>
  static V apply(V left, V right) {
    // The two orders disagree only on zeros and NaNs, where OR keeps the minus sign or the NaN.
    return bits_as<V>(bits_as<Words>(Min::apply(left, right)) |
                      bits_as<Words>(Min::apply(right, left)));
  }
};

struct FloatMax {
  template <class V>
  static V apply(V left, V right) {
    return -FloatMin::apply(-left, -right);
  }
};

/// (a + bi)(c + di) on alternating real and imaginary lanes, without C's recovery of infinities.
class ComplexMultiply {
 public:
  template <class V>
  static V apply(V left, V right) {
    return multiply(left, right, std::make_index_sequence<sizeof(V) / sizeof(left[0])>{});
  }

 private:
  template <class V, std::size_t... kLane>
  static V multiply(V ab, V cd, std::index_sequence<kLane...>) {
    const V ba = __builtin_shufflevector(ab, ab, (kLane ^ 1)...);
    const V cc = __builtin_shufflevector(cd, cd, (kLane / 2 * 2)...);
    const V dd = __builtin_shufflevector(cd, cd, (kLane | 1)...);
    const V ac_bc = ab * cc;
    const V bd_ad = ba * dd;
    // Negating, unlike blending a difference with a sum, cannot be taken for an fmaddsub.
    return ac_bc +
           __builtin_shufflevector(-bd_ad, bd_ad, (kLane + kLane % 2 * sizeof...(kLane))...);
  }
};

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
