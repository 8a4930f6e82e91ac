#pragma once

#include <algorithm>
#include <chrono>

namespace closeranks::internal {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;

inline constexpr TimePoint kNever = TimePoint::max();

inline TimePoint after(TimePoint start, std::chrono::duration<double> span) {
  // Anything longer, infinity included, would overflow the clock's integer.
  constexpr std::chrono::duration<double> kLongest = std::chrono::years(100);
  return start + std::chrono::duration_cast<Clock::duration>(std::min(span, kLongest));
}

}  // namespace closeranks::internal
