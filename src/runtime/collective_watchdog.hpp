#pragma once

#include <list>
#include <vector>

#include "collectives/runner.hpp"
#include "control/error_state.hpp"
#include "runtime/collective_request.hpp"

namespace closeranks::internal {

/// Decides when a stalled collective has failed, and which ranks to blame. Callers hold the queue's
/// lock.
class CollectiveWatchdog {
 public:
  static constexpr std::chrono::milliseconds kPollInterval{1};

  CollectiveWatchdog(ErrorState& error_state, ShmControlBlock& control_block,
                     CollectiveRunner& context, NetTransfers& net)
      : error_state_(error_state), control_block_(control_block), context_(context), net_(net) {}

  /// For each request, in the queue's order.
  void add(const CollectiveRequest& request);
  void remove(const CollectiveRequest& request) {
    if (!timed_.empty() && timed_.front() == &request) timed_.pop_front();
  }
  void note_progress() { stalled_since_ = kNever; }
  TimePoint stalled_since() const { return stalled_since_; }

  /// Returns when to check again, or kNever after reporting a fault. `gone` was read before the
  /// running call was found unable to go on.
  TimePoint check(const CollectiveRequest& first, std::vector<int> gone, TimePoint now);
  /// How long a call of a broken communicator may wait for the survivors to say who is lost.
  TimePoint decision_deadline(const CollectiveRequest& first, TimePoint now);

 private:
  void note_stall(TimePoint now);
  std::vector<int> still_needed(std::vector<int> gone);
  TimePoint check_deadlines(const CollectiveRequest& first, TimePoint now);
  std::vector<int> find_culprits(const std::vector<int>& awaited, TimePoint now);

  ErrorState& error_state_;
  ShmControlBlock& control_block_;
  CollectiveRunner& context_;
  NetTransfers& net_;
  /// The requests with a deadline that is earlier than any behind them, so the earliest is first.
  std::list<const CollectiveRequest*> timed_;
  TimePoint stalled_since_ = kNever;
  Deadline stall_deadline_;  ///< Valid while stalled_since_ is.
  TimePoint pinged_at_ = kNever;
  std::uint64_t traffic_seen_ = 0;
};

}  // namespace closeranks::internal
