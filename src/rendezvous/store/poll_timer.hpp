#pragma once

#include <algorithm>
#include <chrono>

#include "base/time.hpp"
#include "base/waiter.hpp"

namespace closeranks::internal {

/// Spaces one rank's polls of a store that all ranks poll. A larger job takes longer to assemble,
/// so the intervals grow with the job, and the number of polls does not.
class PollTimer {
 public:
  explicit PollTimer(int ranks)
      : longest_(std::clamp<Clock::duration>(ranks * std::chrono::milliseconds(4),
                                             kInterruptInterval, std::chrono::milliseconds(500))),
        shortest_(std::min<Clock::duration>(ranks * std::chrono::microseconds(500), longest_)) {}

  Clock::duration longest() const { return longest_; }

  /// True at first, and then once in each interval.
  bool due() {
    const TimePoint now = Clock::now();
    if (now < next_) return false;
    next_ = now + std::clamp((now - started_) / 8, shortest_, longest_);
    return true;
  }

 private:
  Clock::duration longest_;
  Clock::duration shortest_;
  TimePoint started_ = Clock::now();
  TimePoint next_;
};

}  // namespace closeranks::internal
