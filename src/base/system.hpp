#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>

namespace closeranks::internal {

inline constexpr std::size_t kCacheLine = 64;

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// Tells the core that it is in a spin loop.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Adds one to a counter for as long as it lives.
class Counted {
 public:
  explicit Counted(std::atomic<int>& counter) : counter_(counter) { ++counter_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --counter_; }

 private:
  std::atomic<int>& counter_;
};

/// Throws closeranks::Error for errno: "could not <action>: <reason>".
[[noreturn]] void throw_system_error(const char* action);

/// As error.what(), but in plain words for std::bad_alloc.
const char* describe(const std::exception& error);

/// From the kernel's generator, so good for secrets and different in a forked child.
std::uint64_t random_word();

/// Starts a thread that takes no signals, which leaves them to the program's own threads. Throws
/// closeranks::Error at the host's limit.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace closeranks::internal
