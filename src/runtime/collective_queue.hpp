#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "collectives/runner.hpp"
#include "collectives/shm/fast_path.hpp"
#include "platform/sizing.hpp"
#include "runtime/collective_watchdog.hpp"
#include "runtime/two_phase_commit.hpp"

namespace closeranks::internal {

/// Runs a communicator's collectives, one at a time and in the order in which they were called.
class CollectiveQueue final : public ProgressQueue {
 public:
  CollectiveQueue(const Group& group, const Topology& topology, Segment& segment,
                  ErrorState& error_state, Isa isa, const Sizing& sizing);

  /// Queues the request and those chained to it, and starts it if it is first.
  void submit(CollectiveRequest& request, std::unique_lock<std::mutex> turn = {});
  /// True if the call is done. If not, it must be submitted with `turn`, which keeps its place.
  bool try_fast_path(const PlainCall& call, std::unique_lock<std::mutex>& turn);
  /// Gives an asynchronous request that has just started a moment to end on the caller's thread.
  void linger(const CollectiveRequest& request);
  Algorithm last_algorithm();
  /// Refuses further requests.
  void close();
  /// Only once the queue is closed and idle.
  void free_memory();
  /// Stops the collectives of a broken communicator, and says how many are prepared. Gives nothing
  /// if that would have to wait for the lock.
  std::optional<std::uint64_t> try_seal();

  bool advance() override;
  Outlook outlook() override;
  TimePoint supervise(TimePoint now, Request* awaited) override;
  void arm(Sleepers kind) override;
  void disarm_progress_thread() override { context_.slots().disarm(kProgressThread); }
  std::vector<int> awaited_ranks(const Request& request) override;
  Snapshot snapshot() override;
  void fail_all() override;
  void report_failure(const std::exception& error) override;

 private:
  bool advance_locked();
  bool must_stop();
  bool run_current();
  void log_algorithm(const CallRecord& record);
  void prepare();
  void commit();
  void finish_first(std::exception_ptr error);

  void stop();
  void seal();
  bool settle(bool waited_enough);

  ShmControlBlock& control_block_;
  ErrorState& error_state_;
  std::mutex mutex_;
  NetTransfers net_;
  CollectiveRunner context_;
  FastPath fast_path_;
  CollectiveWatchdog watchdog_;
  TwoPhaseCommit commit_;
  const bool oversubscribed_;
  const std::string log_name_;  ///< Tells communicators apart in the log.
  CollectiveRequest* first_ = nullptr;
  CollectiveRequest* current_ = nullptr;  ///< The first, or a later one of its batch.
  CollectiveRequest* last_ = nullptr;
  std::exception_ptr mismatch_;
  /// Whether the fast path has published the next call's first step already.
  bool retaking_ = false;
  bool closed_ = false;
};

}  // namespace closeranks::internal
