#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/time.hpp"
#include "transport/group_id.hpp"

namespace closeranks::internal {

/// The kinds of thread that sleep on a doorbell, as bits, so that each can be woken alone.
enum Sleepers : std::uint32_t { kCallers = 1, kProgressThread = 2, kAllSleepers = 3 };

/// What a process's threads sleep on, whatever they wait for. It lives in shared memory, so peers
/// on the host can ring it. A sleeper takes a ticket, looks for work once more, and then sleeps.
///
/// A ring for the progress thread also marks its group's bucket, so that the thread need not look
/// at every communicator.
class Doorbell {
 public:
  static std::size_t bucket_of(GroupId group) {
    return (group.communicator + group.epoch) % (kWords * kBits);
  }

  std::uint32_t ticket() const { return rings_.load(); }
  /// Returns at once if the bell has rung since `ticket` was taken, and early for a signal.
  void sleep(std::uint32_t ticket, Sleepers kind, TimePoint until);
  /// For news that may concern any group.
  void ring(std::uint32_t kinds);
  void ring(std::uint32_t kinds, GroupId group);

  /// Clears the marks, and calls visit(bucket) for each.
  template <class Visit>
  void take_marks(Visit&& visit) {
    for (std::size_t word = 0; word < kWords; ++word) {
      if (marks_[word].load() == 0) continue;
      for (std::uint64_t bits = marks_[word].exchange(0); bits != 0; bits &= bits - 1) {
        visit(word * kBits + std::countr_zero(bits));
      }
    }
  }

 private:
  static constexpr std::size_t kWords = 15;
  static constexpr std::size_t kBits = 64;

  void wake(std::uint32_t kinds);

  std::atomic<std::uint32_t> rings_{0};
  std::atomic<TimePoint> rung_at_{};
  std::array<std::atomic<std::uint64_t>, kWords> marks_{};
};

}  // namespace closeranks::internal
