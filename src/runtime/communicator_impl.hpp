#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/handles.hpp"
#include "base/memory_reserve.hpp"
#include "base/system.hpp"
#include "closeranks/communicator.hpp"
#include "closeranks/errors.hpp"
#include "collectives/call.hpp"
#include "control/control_thread.hpp"
#include "control/error_state.hpp"
#include "control/group.hpp"
#include "platform/sizing.hpp"
#include "runtime/collective_queue.hpp"
#include "runtime/p2p/p2p_queue.hpp"
#include "transport/shm/segment.hpp"

namespace closeranks::internal {

class BarrierSubgroups;

/// A communicator's share in the process's threads and connections.
class ServiceShare {
 public:
  virtual ~ServiceShare() = default;
  virtual void release() = 0;
  /// After release(): waits for the services to stop, if this was the last share.
  virtual void await_stop(bool broken) = 0;
};

/// The state behind a communicator in every language. Pending requests keep the object alive.
class CommunicatorImpl final : public std::enable_shared_from_this<CommunicatorImpl>,
                               ControlThread::Client {
 public:
  /// `segment` is the memory of this rank's host. If it is empty, the caller must report a fault.
  static std::shared_ptr<CommunicatorImpl> make(Group group, Mapping segment, Seconds timeout,
                                                Isa isa, std::unique_ptr<ServiceShare> services);
  ~CommunicatorImpl();

  static const Sizing& sizing_for(const Group& group);

  std::uint64_t registry_key() const { return registry_key_; }
  int rank() const { return group_.rank; }
  int size() const { return group_.size(); }
  const Group& group() const { return group_; }
  /// Where the ranks physically are.
  const Topology& machines() const { return machines_; }
  Isa isa() const { return isa_; }
  ErrorState& error_state();
  std::array<ProgressQueue*, 2> queues() { return {&collectives_, &p2p_}; }
  Stats stats();
  Algorithm last_algorithm() { return collectives_.last_algorithm(); }
  bool closed() const { return segment_.control_block.has_left(topology_.local_rank()); }
  /// Throws unless this process may still call it.
  void require_open() const;
  /// Whether this object is a forked child's copy, which cannot be used.
  bool inherited() const { return fork_guard_.inherited(); }

  Work run(Call&& call, Mode mode);
  /// As run(), but makes no Call unless it has to.
  Work run_plain(const PlainCall& call, Mode mode);
  /// Calls that are all checked before any of them moves data. The Work is that of the last.
  Work run_batch(std::vector<Call> calls, Mode mode, Results results = Results::separate);
  /// Gives a call with bad arguments its place in the order, so that the other ranks raise
  /// Mismatch. The caller raises its own error afterwards.
  void run_rejected(Collective collective, const std::string& reason, Mode mode);
  /// Returns prepare(). If that throws, the call is rejected in its turn first.
  template <class Prepare>
  auto prepare_or_reject(Collective collective, Mode mode, Prepare&& prepare) try {
    return prepare();
  } catch (const std::exception& error) {
    run_rejected(collective, describe(error), mode);
    throw;
  }
  Work send(Array input, int destination, std::int64_t tag, Mode mode);
  Work recv(Array output, int source, std::int64_t tag, Mode mode);

  /// False if `give_up` comes first. Throws the request's error.
  bool wait(Request& request, Deadline give_up = {});

  /// Starts the communicator's clock for an asynchronous call, as wait() does, and returns.
  static void mark_awaited(const Work& work);

  /// An error that says whom a pending call is waiting for.
  static Timeout still_waiting(const Work& work, Seconds waited);
  /// Gives an asynchronous call its one listener.
  static void listen(const Work& work, Listener& listener) {
    Request& request = *work.request_;
    request.listener = &listener;
    if (request.ended_or_heard.exchange(true)) listener.request_ended();
  }

  /// Breaks the communicator for everyone. No pending request touches its arrays afterwards.
  /// `what` completes "rank N ...".
  void abort(const std::string& what);
  /// Has every pending request end, once the communicator is broken.
  void fail_all();
  /// Breaks the communicator for an interrupt() anywhere in its tree. Does not wait.
  void take_interruption(const Fault& fault);
  bool interrupted() const { return interrupted_.load(); }
  /// Only one call at a time may form the next epoch; any other throws.
  std::unique_lock<std::mutex> claim_succession();
  /// The next epoch, if the call that formed it has thrown. It is broken, and close() closes it
  /// too.
  std::shared_ptr<CommunicatorImpl> failed_successor();
  void keep_failed_successor(std::shared_ptr<CommunicatorImpl> successor);
  /// close() closes the child first.
  void add_child(std::shared_ptr<CommunicatorImpl> child);
  /// The state of elastic_barrier(), which make() gives on first use.
  BarrierSubgroups& barrier_subgroups(std::shared_ptr<BarrierSubgroups> (*make)(CommunicatorImpl&));
  /// A caller that is `failing` has its pending calls aborted, since peers may never match them.
  void close(bool failing = false);

 private:
  CommunicatorImpl(Group group, Mapping segment, Seconds timeout, Isa isa,
                   std::unique_ptr<ServiceShare> services);

  void take_news(const RecoveryState& recovery) override;
  void take_fault(const Fault& fault) override { error_state_.report(fault); }
  std::optional<std::uint64_t> try_seal() override { return collectives_.try_seal(); }

  void require_own_process() const;
  template <class Kind, class Start, class... Arguments>
  Work launch(Mode mode, Start&& start, Arguments&&... arguments);
  template <class Drive>
  bool attend(ProgressQueue& queue, Drive&& drive);
  void abort_for_current_exception();
  Work work_for(const std::shared_ptr<Request>& request);
  void abandon(Request& request) noexcept;
  Work run(Call&& call, Mode mode, std::unique_lock<std::mutex> turn);
  void validate_or_reject(ValidatedCall& validated, Mode mode);
  void sign_again(ValidatedCall& validated);
  void leave();
  void trace_membership(TraceEvent::Kind change) const;
  void flush_fault();
  void hand_over(ProgressQueue& queue);

  ForkGuard fork_guard_;
  const std::unique_ptr<ServiceShare> services_;
  std::mutex lifecycle_mutex_;  ///< For the next five.
  bool left_ = false;
  std::uint64_t registry_key_ = 0;
  std::shared_ptr<CommunicatorImpl> failed_successor_;
  std::vector<std::shared_ptr<CommunicatorImpl>> children_;
  std::shared_ptr<BarrierSubgroups> barrier_subgroups_;
  Group group_;
  Topology topology_;
  Topology machines_;
  Isa isa_;
  Segment segment_;
  ErrorState error_state_;
  CollectiveQueue collectives_;
  P2pQueue p2p_;
  std::atomic<bool> interrupted_{false};
  std::mutex succession_;
};

/// Describes the exception that is being handled, in words that complete "rank N ...".
std::string describe_current_failure(const char* during);

}  // namespace closeranks::internal
