#pragma once

#include <cfenv>
#include <cstdint>

// Floating-point modes that a caller may have set, and that kernels must ignore.
namespace closeranks::internal::inputs {

#if defined(__x86_64__)
// Rounding down, up and to zero; flush-to-zero; denormals-are-zero; every exception unmasked.
constexpr std::uint64_t kHostileModes[] = {0x3f80, 0x5f80, 0x7f80, 0x9f80, 0x1fc0, 0x0000};
inline std::uint64_t float_mode() { return __builtin_ia32_stmxcsr() & ~0x3fU; }
inline void set_float_mode(std::uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
// Rounding up, down and to zero; flush-to-zero; the alternative half format; every trap enabled.
constexpr std::uint64_t kHostileModes[] = {1 << 22,           2 << 22, 3 << 22,
                                           1 << 24 | 1 << 19, 1 << 26, 0x9f00};
inline std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(std::uint64_t mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
constexpr std::uint64_t kHostileModes[] = {FE_DOWNWARD, FE_UPWARD, FE_TOWARDZERO};
inline std::uint64_t float_mode() { return std::fegetround(); }
inline void set_float_mode(std::uint64_t mode) { std::fesetround(static_cast<int>(mode)); }
#endif

}  // namespace closeranks::internal::inputs
