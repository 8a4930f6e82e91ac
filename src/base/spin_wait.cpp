#include "base/spin_wait.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "base/tuning.hpp"

namespace closeranks::internal {
namespace {

constexpr Clock::duration kLongestUsefulWakeUp = tuning::kLongestSpin / tuning::kWakeUpsPerSpin;

/// A low quantile, since the slow wake-ups of a busy host say nothing about the cost of sleeping.
std::atomic<Clock::duration> wake_up_time{kLongestUsefulWakeUp};
std::atomic<TimePoint> no_yield_until{};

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

bool SpinWait::yield() {
  // A woken thread goes before the program, whereas one that has yielded goes after.
  if (role_ == Role::background) return false;
  if (read_at_ == kNever) read_clock();
  const TimePoint before = read_at_;
  if (before < no_yield_until.load(std::memory_order_relaxed)) return false;
  sched_yield();
  read_clock();
  // A stranger may have had the CPU. If it was a peer, a sleep costs little beside so long a turn.
  if (const Clock::duration lost = read_at_ - before; lost >= tuning::kLongestSpin) {
    const auto pause = std::min(tuning::kPausePerLongYield * lost, tuning::kLongestPauseInYielding);
    no_yield_until.store(read_at_ + pause, std::memory_order_relaxed);
  }
  expired_ = read_at_ - started_ >= tuning::kLongestSpin;
  return !expired_;
}

bool SpinWait::expire() {
  read_clock();
  const Clock::duration wake_up = wake_up_time.load(std::memory_order_relaxed);
  const Clock::duration worthwhile =
      role_ == Role::background
          ? std::max(tuning::kWakeUpsPerBackgroundSpin * wake_up, last_step_)
          : std::max(tuning::kWakeUpsPerSpin * wake_up, tuning::kStepsPerSpin * last_step_);
  return expired_ = read_at_ - started_ >= std::min(worthwhile, tuning::kLongestSpin);
}

void SpinWait::restart() {
  const TimePoint now = Clock::now();
  if (read_at_ != kNever) last_step_ = now - read_at_;
  started_ = read_at_ = now;
  expired_ = false;
}

}  // namespace closeranks::internal
