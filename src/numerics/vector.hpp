#pragma once

#include <cstddef>
#include <cstdint>

// Code that is built once per instruction set lives in that build's namespace and calls no inline
// function from outside it, not even std::min or std::bit_cast: the linker keeps one copy of such a
// function for all callers, and it could be the AVX-512 one.
#ifndef CLOSERANKS_KERNELS
#error "Only sources that are built per instruction set may include this header"
#endif

namespace closeranks::internal::CLOSERANKS_KERNELS {

constexpr std::size_t kVectorBytes = CLOSERANKS_VECTOR_BYTES;

template <class T, std::size_t kLanes>
struct VectorOf {
  using Type __attribute__((vector_size(sizeof(T) * kLanes))) = T;
};

/// By default, one full register.
template <class T, std::size_t kLanes = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, kLanes>::Type;

using Floats = Vector<float>;
using Words = Vector<std::uint32_t>;

/// One T for each lane of Floats.
template <class T>
using PerFloat = Vector<T, kVectorBytes / sizeof(float)>;

template <class To, class From>
inline To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
inline T load(const std::byte* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(std::byte* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
