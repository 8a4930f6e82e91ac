#pragma once

#include <atomic>
#include <cstdint>

#include "base/time.hpp"

namespace closeranks::internal {

/// The kinds of thread that sleep on a doorbell, as bits, so that each can be woken alone.
enum Sleepers : std::uint32_t { kCallers = 1, kProgressThread = 2, kAllSleepers = 3 };

/// What a process's threads sleep on, whatever they wait for. It lives in shared memory, so peers
/// on the host can ring it. A sleeper takes a ticket, looks for work once more, and then sleeps.
class Doorbell {
 public:
  std::uint32_t ticket() const { return rings_.load(); }
  /// Returns at once if the bell has rung since `ticket` was taken, and early for a signal.
  void sleep(std::uint32_t ticket, Sleepers kind, TimePoint until);
  void ring(std::uint32_t kinds);

 private:
  std::atomic<std::uint32_t> rings_{0};
};

}  // namespace closeranks::internal
