#pragma once

#include <complex>
#include <cstdint>
#include <type_traits>

namespace closeranks {

#pragma GCC visibility push(default)

enum class DType : std::uint8_t {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
  opaque,  ///< Any other plain data. It can be moved but not reduced.
};

enum class Op : std::uint8_t { sum, avg, prod, min, max, bit_and, bit_or, bit_xor, premul_sum };

/// An operator and, for Op::premul_sum, the factor by which this rank's input is multiplied.
struct Reduction {
  Reduction(Op op = Op::sum, double factor = 1.0) : op(op), factor(factor) {}

  Op op;
  double factor;
};

/// The 8-bit formats. e4m3 is the variant without infinity, and hif8 is HiFloat8.
enum class Wire : std::uint8_t { none, e4m3, e5m2, hif8, int8 };

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
    constexpr auto narrowest = std::is_signed_v<T> ? DType::int8 : DType::uint8;
    constexpr int doublings = (sizeof(T) >= 2) + (sizeof(T) >= 4) + (sizeof(T) >= 8);
    return static_cast<DType>(static_cast<int>(narrowest) + doublings);
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::complex64;
  } else if constexpr (std::is_same_v<T, std::complex<double>>) {
    return DType::complex128;
  } else {
    return DType::opaque;
  }
}

#pragma GCC visibility pop

}  // namespace closeranks
