#include "transport/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace closeranks::internal {

void Doorbell::sleep(std::uint32_t ticket, Sleepers kind, TimePoint until) {
  // The futex and steady_clock both count on CLOCK_MONOTONIC.
  const std::int64_t nanoseconds = std::chrono::nanoseconds(until.time_since_epoch()).count();
  const timespec deadline{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &rings_, FUTEX_WAIT_BITSET, ticket, until == kNever ? nullptr : &deadline,
          nullptr, kind);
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
  rings_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, kinds);
}

}  // namespace closeranks::internal
