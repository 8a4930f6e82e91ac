#include "transport/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

#include "base/spin_wait.hpp"

namespace closeranks::internal {

void Doorbell::sleep(std::uint32_t ticket, Sleepers kind, TimePoint until) {
  // The futex and steady_clock both count on CLOCK_MONOTONIC.
  const std::int64_t nanoseconds = std::chrono::nanoseconds(until.time_since_epoch()).count();
  const timespec deadline{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  const timespec* limit = until == kNever ? nullptr : &deadline;
  if (syscall(SYS_futex, &rings_, FUTEX_WAIT_BITSET, ticket, limit, nullptr, kind) != 0) return;
  // The difference can be negative if the waker has a time namespace of its own.
  const Clock::duration taken = Clock::now() - rung_at_.load(std::memory_order_relaxed);
  if (taken.count() > 0) SpinWait::record_wake_up(taken);
}

void Doorbell::ring(std::uint32_t kinds) {
  if ((kinds & kProgressThread) != 0) {
    for (auto& word : marks_) word = UINT64_MAX;
  }
  wake(kinds);
}

void Doorbell::ring(std::uint32_t kinds, GroupId group) {
  const std::size_t bucket = bucket_of(group);
  if ((kinds & kProgressThread) != 0) marks_[bucket / kBits] |= std::uint64_t{1} << bucket % kBits;
  wake(kinds);
}

void Doorbell::wake(std::uint32_t kinds) {
  rung_at_.store(Clock::now(), std::memory_order_relaxed);
  rings_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, kinds);
}

}  // namespace closeranks::internal
