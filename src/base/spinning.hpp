#pragma once

#include <sched.h>

#include <atomic>

#include "base/time.hpp"
#include "base/tuning.hpp"

namespace closeranks::internal {

/// Learns whether spinning pays in this process. It does not while others want the core, since the
/// peer that it waits for is likely to be one of them.
class Spinning {
 public:
  static bool pays() { return !crowded.load(std::memory_order_relaxed); }

  static void yield() {
    const TimePoint before = Clock::now();
    sched_yield();
    crowded.store(Clock::now() - before > tuning::kYieldThatSwitched, std::memory_order_relaxed);
  }

 private:
  static inline std::atomic<bool> crowded{false};
};

}  // namespace closeranks::internal
