#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "membership/membership_protocol.hpp"
#include "transport/shm/control_block.hpp"

namespace closeranks::internal {

/// A communicator's place on its process's Council, for the threads that make and drive its calls.
/// The doorbell rings when there is news.
class Seat {
 public:
  explicit Seat(GroupId group) : group_(group) {}

  /// Has the survivors seek a verdict, unless they already do.
  void convene(const Fault& cause);
  /// This rank cannot take the verdict, so it must not go on with those who do.
  void resign();
  void ask_to_shrink(const std::vector<int>& excluded);
  void close();
  static void ping(ProcessId process);

  void take_news(const Proceedings& proceedings) {
    const std::lock_guard lock(mutex_);
    proceedings_ = proceedings;
    if (proceedings.evicted) evicted_ = true;
    has_verdict_ = proceedings.verdict.has_value();
  }

  Proceedings proceedings() const {
    const std::lock_guard lock(mutex_);
    return proceedings_;
  }
  bool evicted() const { return evicted_.load(); }
  /// The verdict, if this rank is among those who take it.
  std::optional<Outcome> verdict_for(int rank) const {
    const std::lock_guard lock(mutex_);
    const std::optional<Outcome>& verdict = proceedings_.verdict;
    const bool takes = verdict && !resigned_ && std::ranges::binary_search(verdict->members, rank);
    return takes ? verdict : std::nullopt;
  }
  /// Whether there is no verdict to wait for any more.
  bool settled() const { return has_verdict_.load() || evicted(); }

 private:
  const GroupId group_;
  std::atomic<bool> convened_{false};
  std::atomic<bool> has_verdict_{false};
  std::atomic<bool> evicted_{false};
  std::atomic<bool> resigned_{false};
  std::atomic<bool> closed_{false};
  mutable std::mutex mutex_;
  Proceedings proceedings_;
};

}  // namespace closeranks::internal
