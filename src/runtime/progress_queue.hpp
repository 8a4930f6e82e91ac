#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <vector>

#include "base/deadline.hpp"
#include "base/spin_wait.hpp"
#include "closeranks/communicator.hpp"
#include "runtime/recording/call_log.hpp"
#include "transport/doorbell.hpp"

namespace closeranks::internal {

class ProgressQueue;

/// Told once that an asynchronous request needs its arrays no more: on any thread, and perhaps
/// under the queue's lock.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual void request_ended() noexcept = 0;
};

/// A call in flight. A blocking call keeps it on its stack.
struct Request {
  ProgressQueue* queue = nullptr;
  std::shared_ptr<Request> keep_alive;  ///< An asynchronous request owns itself until it is done.
  std::atomic<bool> awaited{false};  ///< Whether somebody waits for it with no limit of their own.
  std::atomic<bool> done{false};
  Listener* listener = nullptr;
  /// Set both by ending and by listening. Whichever comes second tells the listener.
  std::atomic<bool> ended_or_heard{false};
  // The results, which may be read once it is done.
  std::exception_ptr error;
  int source = any_source;
  CallLog::Entry entry;  ///< Fixed once it is admitted.
};

/// A request, as `closeranks status` shows it.
struct PendingCall {
  CallRecord record;
  bool background;
  TimePoint stalled_since;  ///< kNever while it moves.
  std::vector<int> awaited;
  bool holds_up =
      true;  ///< False for a background send or recv that the program does not wait for yet.
  std::size_t more = 0;  ///< Requests that are queued behind it.
  bool awaits_decision = false;
  std::uint64_t call_number = 0;  ///< Only for a collective that is running across hosts.
};

struct Snapshot {
  std::vector<CallRecord> last_calls;
  std::vector<PendingCall> pending;
};

/// Requests that move forward together, whichever thread drives them: a waiting caller if there is
/// one, else the progress thread. No method blocks, and any thread may call any of them.
class ProgressQueue {
 public:
  ProgressQueue(Doorbell& doorbell, GroupId group)
      : doorbell_(doorbell), group_id_(group), log_(group) {}
  virtual ~ProgressQueue() = default;

  /// Does a bounded amount of work. False if there was none to do.
  virtual bool advance() = 0;
  /// What the queue waits for, once advance() has found no work.
  struct Outlook {
    bool peer_needs_cpu = false;
    /// If not null, there is no work until this word of shared memory reaches `value`.
    const std::atomic<std::uint64_t>* flag = nullptr;
    std::uint64_t value = 0;
  };
  virtual Outlook outlook() = 0;
  /// Fails the requests that can no longer finish. Returns the next deadline. `awaited` is
  /// the request for which the calling thread waits with no limit of its own, if any.
  virtual TimePoint supervise(TimePoint now, Request* awaited) = 0;
  /// Makes the request time out as if a thread were waiting for it. A collective always does.
  virtual void time_in_background(Request& /*request*/) {}
  /// Asks for the doorbell to be rung when there may be work.
  virtual void arm(Sleepers kind) = 0;
  /// Takes that back for the progress thread, as far as it is cheap, while a caller drives.
  virtual void disarm_progress_thread() = 0;
  /// The ranks for which a pending request is waiting.
  virtual std::vector<int> awaited_ranks(const Request& request) = 0;
  virtual Snapshot snapshot() = 0;
  /// Fails every request. The communicator must be broken.
  virtual void fail_all() = 0;
  /// Breaks the communicator, for an exception from any of the above.
  virtual void report_failure(const std::exception& error) = 0;

  /// Does some work, or else waits a moment for some. False if the thread should sleep now.
  bool advance_or_pause(SpinWait& spin);
  /// Drives on the caller's thread: spins briefly, then sleeps. False if `give_up` comes first.
  /// After an exception the caller must abort the communicator.
  bool drive_until_done(Request& request, Deadline give_up);
  bool drive_until_idle();

  GroupId group_id() const { return group_id_; }
  bool idle() const { return pending_.load() == 0; }
  bool driven() const { return drivers_.load() != 0; }
  const CallLog& log() const { return log_; }

 protected:
  /// Callers of these three hold the queue's lock. `turn` is as in CallLog::begin().
  void admit(Request& request, const CallRecord& record, bool turn = true) {
    request.queue = this;
    request.entry.record = record;
    log_.begin(request.entry, turn);
    pending_.store(pending_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }
  /// The request may be gone when this returns.
  void finish(Request& request, std::exception_ptr error = nullptr);
  /// For a collective that has succeeded without a request.
  const CallRecord& record_fast_path(Collective collective, const Array& input) {
    return log_.add_finished(CallRecord::of(collective, input));
  }
  void record_wait(SpinWait& spin) {
    if (const Clock::duration waited = spin.take_waited(); waited.count() != 0)
      log_.add_wait(waited);
  }
  static std::exception_ptr closed_error();

 private:
  template <class Done>
  bool drive(Done&& done, Request* awaited, Deadline give_up, bool timed);

  Doorbell& doorbell_;
  const GroupId group_id_;
  std::atomic<int> pending_{0};
  std::atomic<int> drivers_{0};
  std::atomic<int> sleeping_drivers_{0};
  CallLog log_;
};

}  // namespace closeranks::internal
