#pragma once

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "base/dtype.hpp"
#include "closeranks/types.hpp"

// What a reduction must give, one element at a time. It shares no code or method with the kernels.
namespace closeranks::internal::oracle {

using Bytes = std::vector<std::byte>;

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

/// A float of 8 or 16 bits, as a table of its magnitudes. Rounding is a search for the nearest.
class NarrowFloat {
 public:
  enum class Kind { ieee, fn, fnuz };

  NarrowFloat(int bits, int mantissa_bits, int bias, Kind kind)
      : bytes_(bits / 8), sign_(1U << (bits - 1)), kind_(kind) {
    const unsigned one = 1U << mantissa_bits;
    overflow_ = sign_ - (kind == Kind::ieee ? one : kind == Kind::fn ? 1 : 0);
    for (unsigned code = 0; code <= overflow_; ++code) {
      const int exponent = static_cast<int>(code / one);
      const unsigned mantissa = code % one + (exponent > 0 ? one : 0);
      magnitudes_.push_back(std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits));
    }
  }

  float decode(const std::byte* from) const {
    const unsigned code = bytes_ == 1 ? read<std::uint8_t>(from) : read<std::uint16_t>(from);
    const unsigned index = code & (sign_ - 1);
    if (kind_ == Kind::fnuz && code == sign_) return NAN;
    if (index > overflow_ || (index == overflow_ && kind_ != Kind::ieee)) return NAN;
    const float magnitude = index == overflow_ ? INFINITY : static_cast<float>(magnitudes_[index]);
    return code >= sign_ ? -magnitude : magnitude;
  }

  void encode(std::byte* to, float value) const {
    unsigned code = kind_ == Kind::fnuz ? sign_ : sign_ - 1;
    if (!std::isnan(value)) {
      code = nearest(std::fabs(value));
      if (std::signbit(value) && (code != 0 || kind_ != Kind::fnuz)) code |= sign_;
    }
    std::memcpy(to, &code, bytes_);
  }

 private:
  unsigned nearest(double magnitude) const {
    if (magnitude >= magnitudes_.back()) return overflow_;
    const unsigned above =
        std::upper_bound(magnitudes_.begin(), magnitudes_.end(), magnitude) - magnitudes_.begin();
    const double middle = (magnitudes_[above - 1] + magnitudes_[above]) / 2;
    if (magnitude == middle) return above - above % 2;
    return magnitude > middle ? above : above - 1;
  }

  std::size_t bytes_;
  unsigned sign_;
  Kind kind_;
  unsigned overflow_;  ///< The code after the largest finite one.
  std::vector<double> magnitudes_;
};

/// Null for the other dtypes.
inline const NarrowFloat* narrow_float(DType dtype) {
  using enum NarrowFloat::Kind;
  static const std::pair<DType, NarrowFloat> formats[] = {
      {DType::float8_e4m3fn, {8, 3, 7, fn}},  {DType::float8_e4m3fnuz, {8, 3, 8, fnuz}},
      {DType::float8_e5m2, {8, 2, 15, ieee}}, {DType::float8_e5m2fnuz, {8, 2, 16, fnuz}},
      {DType::float16, {16, 10, 15, ieee}},   {DType::bfloat16, {16, 7, 127, ieee}}};
  for (const auto& [listed, format] : formats) {
    if (listed == dtype) return &format;
  }
  return nullptr;
}

inline bool is_complex(DType dtype) {
  return dtype == DType::complex64 || dtype == DType::complex128;
}
inline bool is_float(DType dtype) {
  return dtype >= DType::float8_e4m3fn && dtype <= DType::complex128;
}

/// The size of a number, of which a complex item has two.
inline std::size_t part_size(DType dtype) { return item_size(dtype) / (is_complex(dtype) ? 2 : 1); }

inline double read_float(DType dtype, const std::byte* from) {
  if (part_size(dtype) <= 2) return narrow_float(dtype)->decode(from);
  return part_size(dtype) == 4 ? read<float>(from) : read<double>(from);
}

inline void write_float(DType dtype, std::byte* to, double value) {
  if (part_size(dtype) <= 2) {
    narrow_float(dtype)->encode(to, static_cast<float>(value));
  } else if (part_size(dtype) == 4) {
    write(to, static_cast<float>(value));
  } else {
    write(to, value);
  }
}

inline bool is_defined(DType dtype, Op op) {
  const bool bitwise = op == Op::bit_and || op == Op::bit_or || op == Op::bit_xor;
  if (dtype == DType::opaque) return false;
  if (is_complex(dtype)) return !bitwise && op != Op::min && op != Op::max;
  if (is_float(dtype)) return !bitwise;
  return op != Op::premul_sum && (dtype != DType::boolean || op != Op::avg);
}

template <class Leaf, class Combine>
auto tree(int first, int size, const Leaf& leaf, const Combine& combine) -> decltype(leaf(0)) {
  if (size == 1) return leaf(first);
  int left = 1;
  while (2 * left < size) left *= 2;
  return combine(tree(first, left, leaf, combine), tree(first + left, size - left, leaf, combine));
}

/// Keeps the compiler from fusing the product with an addition.
template <class T>
T rounded_product(T left, T right) {
  const volatile T product = left * right;
  return product;
}

struct Problem {
  DType dtype;
  Op op;
  std::vector<Bytes> sources;
  std::vector<double> factors;

  int source_count() const { return static_cast<int>(sources.size()); }
};

template <class T>
T reduce_real(const Problem& problem, std::size_t at) {
  const Op op = problem.op;
  const auto leaf = [&](int source) {
    const auto value = static_cast<T>(read_float(problem.dtype, &problem.sources[source][at]));
    if (op != Op::premul_sum) return value;
    return rounded_product(value, static_cast<T>(problem.factors[source]));
  };
  const T result = tree(0, problem.source_count(), leaf, [&](T a, T b) -> T {
    if (op == Op::prod) return a * b;
    if (op != Op::min && op != Op::max) return a + b;
    if (std::isnan(a) || std::isnan(b)) return NAN;
    const bool a_is_less = a == b ? std::signbit(a) : a < b;
    return a_is_less == (op == Op::min) ? a : b;
  });
  return op == Op::avg ? result / static_cast<T>(problem.source_count()) : result;
}

template <class T>
std::complex<T> multiply_complex(const Problem& problem, std::size_t at) {
  using Complex = std::complex<T>;
  const auto leaf = [&](int source) { return read<Complex>(&problem.sources[source][at]); };
  return tree(0, problem.source_count(), leaf, [](Complex x, Complex y) {
    return Complex(rounded_product(x.real(), y.real()) - rounded_product(x.imag(), y.imag()),
                   rounded_product(x.real(), y.imag()) + rounded_product(x.imag(), y.real()));
  });
}

inline bool reduce_boolean(const Problem& problem, std::size_t at) {
  int trues = 0;
  for (const Bytes& source : problem.sources) trues += source[at] != std::byte{0};
  const Op op = problem.op;
  if (op == Op::bit_xor) return trues % 2 == 1;
  if (op == Op::prod || op == Op::min || op == Op::bit_and) return trues == problem.source_count();
  return trues > 0;
}

/// Only the low bytes of the result count.
inline __int128_t reduce_integer(const Problem& problem, std::size_t at) {
  const std::size_t size = item_size(problem.dtype);
  const auto leaf = [&](int source) {
    __int128_t value = 0;
    std::memcpy(&value, &problem.sources[source][at], size);
    const __int128_t range = __int128_t{1} << (8 * size);
    return problem.dtype <= DType::int64 && value >= range / 2 ? value - range : value;
  };
  const auto combine = [&](__int128_t a, __int128_t b) -> __int128_t {
    switch (problem.op) {
      case Op::prod:
        return static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b);
      case Op::min:
        return std::min(a, b);
      case Op::max:
        return std::max(a, b);
      case Op::bit_and:
        return a & b;
      case Op::bit_or:
        return a | b;
      case Op::bit_xor:
        return a ^ b;
      default:
        return a + b;
    }
  };
  const __int128_t result = tree(0, problem.source_count(), leaf, combine);
  return problem.op == Op::avg ? result / problem.source_count() : result;
}

inline Bytes reduce(const Problem& problem) {
  const DType dtype = problem.dtype;
  const bool whole_items = is_complex(dtype) && problem.op == Op::prod;
  const std::size_t step = whole_items ? item_size(dtype) : part_size(dtype);
  Bytes result(problem.sources[0].size());
  for (std::size_t at = 0; at < result.size(); at += step) {
    std::byte* to = &result[at];
    if (dtype == DType::boolean) {
      write(to, reduce_boolean(problem, at));
    } else if (!is_float(dtype)) {
      const __int128_t value = reduce_integer(problem, at);
      std::memcpy(to, &value, step);
    } else if (whole_items && dtype == DType::complex64) {
      write(to, multiply_complex<float>(problem, at));
    } else if (whole_items) {
      write(to, multiply_complex<double>(problem, at));
    } else if (step == 8) {
      write(to, reduce_real<double>(problem, at));
    } else {
      write_float(dtype, to, reduce_real<float>(problem, at));
    }
  }
  return result;
}

/// The byte offset of the first number that differs. All NaNs count as equal.
inline std::optional<std::size_t> first_difference(DType dtype, std::span<const std::byte> actual,
                                                   std::span<const std::byte> expected) {
  const std::size_t step = part_size(dtype);
  for (std::size_t at = 0; at < actual.size(); at += step) {
    if (std::memcmp(&actual[at], &expected[at], step) == 0) continue;
    if (!is_float(dtype) || !std::isnan(read_float(dtype, &actual[at])) ||
        !std::isnan(read_float(dtype, &expected[at]))) {
      return at;
    }
  }
  return std::nullopt;
}

}  // namespace closeranks::internal::oracle
