#pragma once

#include <cstdint>
#include <utility>

#include "base/system.hpp"
#include "base/time.hpp"

namespace closeranks::internal {

/// The one waiting policy: decides whether a waiter spins, yields or goes to sleep.
///
/// A waiter yields only to a peer that needs its CPU, because a yield to a stranger costs a whole
/// time slice. Otherwise the waiter spins for a multiple of two times that are measured here: a
/// wake-up, and the waiter's own last step. With less than a wake-up, two ranks would put each
/// other to sleep in turn. With less than a step, a large call would sleep at every step.
class SpinWait {
 public:
  enum class Role : std::uint8_t {
    foreground,  ///< The CPU has nothing better to do.
    background,  ///< The program wants the CPU, so spinning may cost only what sleeping would.
  };

  explicit SpinWait(Role role) : role_(role) {}

  /// Polls ready() a few times, or yields once. False if the waiter should sleep now.
  template <class Ready>
  bool pause(bool peer_needs_cpu, const Ready& ready) {
    constexpr int kPollsPerClockReading = 16;
    if (expired_) return false;
    if (peer_needs_cpu) return yield();
    for (int poll = 0; poll < kPollsPerClockReading; ++poll) {
      if (ready()) return true;
      cpu_relax();
    }
    return !expire();
  }
  /// Reads the clock. True if the time for spinning is over.
  bool expire();
  /// The waiter has taken a step, and a new wait begins.
  void restart();
  /// The waiter has slept.
  void count_sleep() { read_clock(); }
  /// The time waited since the last call, less any wait that ended before the clock was read.
  Clock::duration take_waited() { return std::exchange(waited_, {}); }

  /// A sample of the time from waking a thread until the thread runs.
  static void record_wake_up(Clock::duration taken);

 private:
  bool yield();
  void read_clock();

  Role role_;
  bool expired_ = false;
  TimePoint read_at_ = kNever;
  TimePoint started_ = kNever;
  Clock::duration last_step_{};
  Clock::duration waited_{};
};

}  // namespace closeranks::internal
