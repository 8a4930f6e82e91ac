#pragma once

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

#include "numerics/vector.hpp"

namespace closeranks::internal::CLOSERANKS_KERNELS {

/// While it lives, this thread rounds to nearest even, keeps subnormals and traps on nothing.
/// Like any arithmetic, the guarded code may leave exception flags raised.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : callers_(read()) {
    if (!is_default(callers_)) [[unlikely]] {
      write_default();
    }
  }
  ~DefaultFloatMode() {
    if (!is_default(callers_)) [[unlikely]] {
      write(callers_);
    }
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  // The memory clobbers keep loads and stores, and so the arithmetic between them, in the scope.
#if defined(__x86_64__)
  using Mode = std::uint32_t;
  static constexpr Mode kAllExceptionsMasked = 0x1f80;
  static constexpr Mode kExceptionFlags = 0x3f;

  static Mode read() {
    Mode mode;
    asm volatile("stmxcsr %0" : "=m"(mode));
    return mode;
  }
  static void write(Mode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
  static void write_default() { write(kAllExceptionsMasked); }
  static bool is_default(Mode mode) { return (mode & ~kExceptionFlags) == kAllExceptionsMasked; }
#elif defined(__aarch64__)
  using Mode = std::uint64_t;

  static Mode read() {
    Mode mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
  static void write_default() { write(0); }
  static bool is_default(Mode mode) { return mode == 0; }
#else
  using Mode = std::fenv_t;

  static Mode read() {
    Mode mode;
    std::fegetenv(&mode);
    return mode;
  }
  static void write(const Mode& mode) { std::fesetenv(&mode); }
  static void write_default() { std::fesetenv(FE_DFL_ENV); }
  static bool is_default(const Mode&) { return false; }
#endif

  Mode callers_;
};

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
