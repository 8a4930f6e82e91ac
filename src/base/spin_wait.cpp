#include "base/spin_wait.hpp"

#include <algorithm>
#include <atomic>

#include "base/tuning.hpp"

namespace closeranks::internal {
namespace {

constexpr Clock::duration kLongestUsefulWakeUp = tuning::kLongestSpin / tuning::kWakeUpsPerSpin;

/// A low quantile, since the slow wake-ups of a busy host say nothing about the cost of sleeping.
std::atomic<Clock::duration> wake_up_time{kLongestUsefulWakeUp};

}  // namespace

void SpinWait::record_wake_up(Clock::duration taken) {
  // Steps down are three times as large as steps up, so the estimate settles at the first quartile.
  const Clock::duration old = wake_up_time.load(std::memory_order_relaxed);
  const Clock::duration next = taken < old ? old - old / 8 : old + old / 24 + Clock::duration(1);
  wake_up_time.store(std::min(next, kLongestUsefulWakeUp), std::memory_order_relaxed);
}

void SpinWait::read_clock() {
  const TimePoint now = Clock::now();
  if (read_at_ == kNever) started_ = read_at_ = now;
  waited_ += now - read_at_;
  read_at_ = now;
}

bool SpinWait::expire(bool yielding) {
  read_clock();
  const Clock::duration wake_up = wake_up_time.load(std::memory_order_relaxed);
  const Clock::duration worthwhile =
      role_ == Role::background
          ? std::max(tuning::kWakeUpsPerBackgroundSpin * wake_up, last_step_)
          : std::max(tuning::kWakeUpsPerSpin * wake_up, tuning::kStepsPerSpin * last_step_);
  const Clock::duration spent = read_at_ - started_;
  return expired_ = spent >= tuning::kLongestSpin || (!yielding && spent >= worthwhile);
}

void SpinWait::restart() {
  const TimePoint now = Clock::now();
  if (read_at_ != kNever) last_step_ = now - read_at_;
  started_ = read_at_ = now;
  expired_ = false;
}

}  // namespace closeranks::internal
