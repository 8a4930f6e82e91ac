#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "membership/membership_protocol.hpp"
#include "transport/shm/control_block.hpp"

namespace closeranks::internal {

/// A thread-safe handle on one communicator's state in the MembershipProtocol. The doorbell rings
/// when the state changes.
class MembershipHandle {
 public:
  explicit MembershipHandle(GroupId group) : group_(group) {}

  /// Has the survivors seek a commit decision, unless they already do.
  void start_agreement(const Fault& cause);
  /// This rank could not honour a decision to commit, so it leaves without a vote and is evicted.
  void abstain();
  void ask_to_shrink(const std::vector<int>& excluded);
  void close();
  static void ping(ProcessId process);

  void take_news(const RecoveryState& recovery) {
    const std::lock_guard lock(mutex_);
    recovery_ = recovery;
    if (recovery.evicted) evicted_ = true;
    has_decision_ = recovery.decision.has_value();
  }

  RecoveryState recovery() const {
    const std::lock_guard lock(mutex_);
    return recovery_;
  }
  bool evicted() const { return evicted_.load(); }
  /// The commit decision, if this rank is among those who take it.
  std::optional<Outcome> decision_for(int rank) const {
    const std::lock_guard lock(mutex_);
    const std::optional<Outcome>& decision = recovery_.decision;
    const bool takes =
        decision && !abstained_ && std::ranges::binary_search(decision->members, rank);
    return takes ? decision : std::nullopt;
  }
  /// Whether there is no commit decision to wait for any more.
  bool settled() const { return has_decision_.load() || evicted(); }

 private:
  const GroupId group_;
  std::atomic<bool> agreement_started_{false};
  std::atomic<bool> has_decision_{false};
  std::atomic<bool> evicted_{false};
  std::atomic<bool> abstained_{false};
  std::atomic<bool> closed_{false};
  mutable std::mutex mutex_;
  RecoveryState recovery_;
};

}  // namespace closeranks::internal
