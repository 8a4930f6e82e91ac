#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "collectives/context.hpp"
#include "collectives/shm/fast_path.hpp"
#include "control/error_state.hpp"
#include "membership/commit_state.hpp"
#include "runtime/progress_queue.hpp"

namespace closeranks::internal {

struct CollectiveRequest : Request {
  explicit CollectiveRequest(Call&& call) : validated{std::move(call)} {}

  ValidatedCall validated;
  Deadline deadline;             ///< Set if the call has a timeout of its own.
  bool continues_batch = false;  ///< If so, it stands or falls with the request before.
  CollectiveRequest* next = nullptr;
};

/// Runs a communicator's collectives in the order in which they were called.
///
/// If the communicator is elastic, a call ends only once all ranks are sure of its result, or the
/// survivors have given their commit decision. Across hosts that takes a vote. On one host the last
/// step is the vote: if all have published it before any fault is posted, each will find it there.
class CollectiveQueue final : public ProgressQueue {
 public:
  CollectiveQueue(const Group& group, const Topology& topology, Segment& segment,
                  ErrorState& error_state, Isa isa);

  /// Queues the request and those chained to it, and starts it if it is first.
  void submit(CollectiveRequest& request, std::unique_lock<std::mutex> turn = {});
  /// True if the call is done. If not, it must be submitted with `turn`, which keeps its place.
  bool try_fast_path(const PlainCall& call, std::unique_lock<std::mutex>& turn);
  /// Gives an asynchronous request that has just started a moment to end on the caller's thread.
  void linger(const CollectiveRequest& request);
  /// Before the first call.
  CopyEngine& copy_engine() { return context_.copy_engine(); }
  /// Refuses further requests.
  void close();
  /// Once it is closed and idle.
  void free_memory();
  /// As ControlThread::Client's. The communicator must be broken.
  std::optional<std::uint64_t> try_seal();

  bool advance() override;
  TimePoint supervise(TimePoint now, Request* awaited) override;
  void arm(Sleepers kind) override;
  std::vector<int> awaited_ranks(const Request& request) override;
  Snapshot snapshot() override;
  void fail_all() override;
  void report_failure(const std::exception& error) override;

 private:
  static constexpr std::chrono::milliseconds kPollInterval{1};

  bool advance_locked();
  bool must_stop();
  bool run_current();
  bool prepare();
  std::vector<int> still_needed(std::vector<int> gone);
  void note_stall(TimePoint now);
  TimePoint check_deadlines(TimePoint now);
  std::vector<int> find_culprits(const std::vector<int>& awaited, TimePoint now);
  void commit();
  void finish_first(std::exception_ptr error);

  void stop();
  void seal();
  bool settle(bool waited_enough);
  TimePoint await_decision(TimePoint now);

  const bool elastic_;
  ShmControlBlock& control_block_;
  ErrorState& error_state_;
  std::mutex mutex_;
  NetTransfers net_;
  CollectiveContext context_;
  FastPath fast_path_;
  CollectiveRequest* first_ = nullptr;
  CollectiveRequest* current_ = nullptr;  ///< The first, or a later one of its batch.
  CollectiveRequest* last_ = nullptr;
  /// The requests with a deadline that is earlier than any behind them, so the earliest is first.
  std::list<const CollectiveRequest*> timed_;
  TimePoint stalled_since_ = kNever;
  Deadline stall_deadline_;  ///< Valid while stalled_since_ is.
  TimePoint pinged_at_ = kNever;
  std::uint64_t traffic_seen_ = 0;
  std::exception_ptr mismatch_;
  CommitState commit_state_;
  Undo undo_;
  std::atomic<std::int64_t> sealed_with_{-1};
  bool ranks_lost_ = false;  ///< Whether that is the fault for which it was sealed.
  bool agreement_started_ = false;
  bool retaking_ = false;
  bool closed_ = false;
};

}  // namespace closeranks::internal
