// Preloaded, makes sched_yield as slow as on a CPU whose kernel mitigates speculation heavily.

#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

extern "C" [[gnu::visibility("default")]] int sched_yield() noexcept {
  const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(2);
  while (std::chrono::steady_clock::now() < until) {
  }
  return static_cast<int>(syscall(SYS_sched_yield));
}
