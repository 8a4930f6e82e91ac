#include "runtime/communicator_impl.hpp"

#include <thread>

#include "base/memory_reserve.hpp"
#include "base/row_memory.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/check/validate.hpp"
#include "collectives/coalescing.hpp"
#include "collectives/select.hpp"
#include "runtime/progress_thread.hpp"
#include "runtime/registry.hpp"

namespace closeranks::internal {

namespace {

constexpr std::chrono::seconds kTimeToEndWhileUnwinding{1};

std::vector<std::shared_ptr<Peer>> neighbours_of(const Group& group) {
  std::vector<std::shared_ptr<Peer>> peers = group.peers;
  std::erase(peers, nullptr);
  return peers;
}

}  // namespace

std::string describe_current_failure(const char* during) {
  try {
    throw;
  } catch (const Error& error) {
    return concat("failed in ", during, ": ", error.what());
  } catch (const std::bad_alloc& error) {
    return concat("failed in ", during, ": ", describe(error));
  } catch (...) {
    return "was interrupted";
  }
}

const Sizing& CommunicatorImpl::sizing_for(const Group& group) {
  return Sizing::of_process(
      static_cast<int>(std::ranges::count(group.machines, group.machines[group.rank])));
}

std::shared_ptr<CommunicatorImpl> CommunicatorImpl::make(Group group, Mapping segment,
                                                         Seconds timeout, Isa isa,
                                                         std::unique_ptr<ServiceShare> services) {
  // A forked child must not so much as lock what the parent's threads may have held.
  std::shared_ptr<CommunicatorImpl> impl(
      new CommunicatorImpl(std::move(group), std::move(segment), timeout, isa, std::move(services)),
      [](CommunicatorImpl* dying) {
        if (!dying->inherited()) delete dying;
      });
  if (FaultPropagator* propagator = impl->error_state_.propagator())
    Network::get().adopt(impl->group_.id, std::shared_ptr<Pollable>(impl, propagator));
  ControlThread::Client* client = impl.get();
  ControlThread::get().open(impl->group_, std::shared_ptr<ControlThread::Client>(impl, client));
  const std::lock_guard lock(impl->lifecycle_mutex_);
  impl->registry_key_ = Registry::get().add(impl);
  impl->trace_membership(TraceEvent::Kind::joined);
  return impl;
}

CommunicatorImpl::CommunicatorImpl(Group group, Mapping segment, Seconds timeout, Isa isa,
                                   std::unique_ptr<ServiceShare> services)
    : services_(std::move(services)),
      group_(std::move(group)),
      topology_(group_.hosts, rank()),
      machines_(group_.machines, rank()),
      isa_(isa),
      segment_(std::move(segment), group_.id, topology_.local_rank(), neighbours_of(group_)),
      error_state_(group_, topology_, segment_, timeout),
      collectives_(group_, topology_, segment_, error_state_, isa, sizing_for(group_)),
      p2p_(group_, topology_, segment_, error_state_, sizing_for(group_)) {}

CommunicatorImpl::~CommunicatorImpl() {
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  leave();
  if (FaultPropagator* propagator = error_state_.propagator()) propagator->retire();
}

void CommunicatorImpl::leave() {
  const std::lock_guard lock(lifecycle_mutex_);
  if (left_) return;
  Registry::get().remove(registry_key_);
  segment_.control_block.post_leaving();
  trace_membership(TraceEvent::Kind::left);
  if (FaultPropagator* propagator = error_state_.propagator()) {
    propagator->progress();
    propagator->discard_data();
  }
  error_state_.membership().close();
  collectives_.free_memory();
  release_spare_rows();
  segment_.detach();
  services_->release();
  left_ = true;
}

void CommunicatorImpl::trace_membership(TraceEvent::Kind change) const {
  TraceFeed* feed = TraceFeed::get();
  if (feed == nullptr) return;
  feed->write({change, 0, group_.id, {.peer = rank()}}, std::as_bytes(std::span(group_.members)));
}

Stats CommunicatorImpl::stats() {
  Stats stats;
  for (const ProgressQueue* queue : queues()) queue->log().add_to(stats);
  return stats;
}

void CommunicatorImpl::take_news(const RecoveryState& recovery) {
  error_state_.membership().take_news(recovery);
  if (error_state_.broken() || !(recovery.agreement_started || recovery.evicted)) return;
  Fault cause{Fault::Kind::other, {}, "the other ranks have given up this epoch"};
  try {
    cause = decode_fault(std::as_bytes(std::span(recovery.cause)));
  } catch (const Error&) {
    // The members round gives no cause.
  }
  error_state_.report(cause);
}

void CommunicatorImpl::take_interruption(const Fault& fault) {
  error_state_.report(fault);
  interrupted_ = true;
  Endpoint::get().doorbell().ring(kAllSleepers, group_.id);
}

std::unique_lock<std::mutex> CommunicatorImpl::claim_succession() {
  std::unique_lock claim(succession_, std::try_to_lock);
  if (!claim) throw Error("another call is replacing this communicator");
  require_open();
  return claim;
}

std::shared_ptr<CommunicatorImpl> CommunicatorImpl::failed_successor() {
  const std::lock_guard lock(lifecycle_mutex_);
  return failed_successor_;
}

void CommunicatorImpl::keep_failed_successor(std::shared_ptr<CommunicatorImpl> successor) {
  const std::lock_guard lock(lifecycle_mutex_);
  children_.push_back(failed_successor_ = std::move(successor));
}

void CommunicatorImpl::add_child(std::shared_ptr<CommunicatorImpl> child) {
  const std::lock_guard lock(lifecycle_mutex_);
  children_.push_back(std::move(child));
}

void CommunicatorImpl::require_open() const {
  require_own_process();
  if (closed()) throw Error("the communicator is closed");
}

BarrierSubgroups& CommunicatorImpl::barrier_subgroups(
    std::shared_ptr<BarrierSubgroups> (*make)(CommunicatorImpl&)) {
  require_open();
  const std::lock_guard lock(lifecycle_mutex_);
  if (!barrier_subgroups_) barrier_subgroups_ = make(*this);
  return *barrier_subgroups_;
}

void CommunicatorImpl::require_own_process() const {
  if (inherited()) {
    throw Error("this communicator belongs to the parent process; a forked child cannot use it");
  }
}

ErrorState& CommunicatorImpl::error_state() {
  require_own_process();
  return error_state_;
}

void CommunicatorImpl::hand_over(ProgressQueue& queue) {
  if (!queue.idle()) ProgressThread::adopt({shared_from_this(), &queue});
}

template <class Drive>
bool CommunicatorImpl::attend(ProgressQueue& queue, Drive&& drive) {
  try {
    const bool done = drive();
    hand_over(queue);
    return done;
  } catch (...) {
    abort_for_current_exception();
    throw;
  }
}

// A request may live on the stack that is unwinding, so this must not fail.
void CommunicatorImpl::abort_for_current_exception() {
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  abort(describe_current_failure("a call"));
}

// An exception that unwinds past the last Work is about to free the call's arrays too.
Work CommunicatorImpl::work_for(const std::shared_ptr<Request>& request) {
  Work work;
  work.impl_ = shared_from_this();
  work.request_ = {request.get(), [impl = work.impl_, request,
                                   before = std::uncaught_exceptions()](Request* /*same*/) {
                     if (std::uncaught_exceptions() > before) impl->abandon(*request);
                   }};
  return work;
}

// A destructor cannot throw for an interrupt, so this leaves the driving to the progress thread.
void CommunicatorImpl::abandon(Request& request) noexcept {
  if (inherited()) return;
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  for (const Deadline deadline(kTimeToEndWhileUnwinding); !request.done.load();) {
    if (deadline.passed()) return abort("left a pending call with an exception");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

bool CommunicatorImpl::wait(Request& request, Deadline give_up) {
  const ReserveScope reserve;
  if (!request.done.load(std::memory_order_acquire)) {
    require_own_process();
    // A wait with its own limit must break nothing, so it does not start the communicator's clock.
    if (!give_up) request.awaited.store(true, std::memory_order_relaxed);
    ProgressQueue& queue = *request.queue;
    if (!attend(queue, [&] { return queue.drive_until_done(request, give_up); })) return false;
  }
  if (!request.error) return true;
  if (!inherited()) flush_fault();
  std::rethrow_exception(request.error);
}

template <class Kind, class Start, class... Arguments>
Work CommunicatorImpl::launch(Mode mode, Start&& start, Arguments&&... arguments) {
  // Not left to the queue: a closed communicator may have no memory reserve to end a request with.
  require_open();
  const auto start_or_abort = [&](Kind& request) {
    try {
      start(request);
      if (mode == Mode::async) hand_over(*request.queue);
    } catch (...) {
      if (request.queue != nullptr) abort_for_current_exception();
      request.keep_alive.reset();
      throw;
    }
  };
  if (mode == Mode::blocking) {
    Kind request(std::forward<Arguments>(arguments)...);
    start_or_abort(request);
    wait(request);
    Work work;
    work.source_ = request.source;
    return work;
  }
  const auto request = std::make_shared<Kind>(std::forward<Arguments>(arguments)...);
  request->keep_alive = request;
  request->entry.background = true;
  start_or_abort(*request);
  return work_for(request);
}

void CommunicatorImpl::validate_or_reject(ValidatedCall& validated, Mode mode) {
  prepare_or_reject(validated.call.collective, mode, [&] {
    // The barriers of init and split are part of a call that has begun.
    if (validated.call.collective != Collective::init) require_reserve();
    validated.blocking = mode == Mode::blocking;
    compute_signature(validated, rank(), size(), isa_);
  });
}

// Peers may have finished the call from what the fast path published, so a rejection comes too
// late.
void CommunicatorImpl::sign_again(ValidatedCall& validated) {
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  validated.blocking = true;
  compute_signature(validated, rank(), size(), isa_);
}

Work CommunicatorImpl::run_batch(std::vector<Call> calls, Mode mode, Results results) {
  require_open();
  const ReserveScope reserve;
  std::vector<ValidatedCall> members;
  members.reserve(calls.size());
  for (Call& call : calls) {
    members.push_back({std::move(call)});
    validate_or_reject(members.back(), mode);
  }
  std::vector<std::shared_ptr<CollectiveRequest>> requests;
  for (ValidatedCall& each : coalesce(std::move(members), results, rank(), size(), isa_)) {
    CollectiveRequest& request =
        *requests.emplace_back(std::make_shared<CollectiveRequest>(Call{}));
    request.validated = std::move(each);
    request.entry.background = mode == Mode::async;
    if (const auto timeout = request.validated.call.timeout) request.deadline = Deadline(*timeout);
    if (requests.size() == 1) continue;
    request.continues_batch = true;
    requests[requests.size() - 2]->next = &request;
  }
  if (requests.empty()) return {};
  for (const auto& request : requests) request->keep_alive = request;
  try {
    collectives_.submit(*requests.front());
    if (mode == Mode::async) collectives_.linger(*requests.front());
    if (mode == Mode::async) hand_over(collectives_);
  } catch (...) {
    abort_for_current_exception();
    throw;
  }
  if (mode == Mode::async) return work_for(requests.back());
  wait(*requests.back());
  return {};
}

Work CommunicatorImpl::run_plain(const PlainCall& call, Mode mode) {
  require_own_process();
  std::unique_lock<std::mutex> turn;
  if (mode == Mode::blocking && collectives_.try_fast_path(call, turn)) return {};
  const ReserveScope reserve;
  return run({call.collective, call.input, call.output, call.reduction, call.root}, mode,
             std::move(turn));
}

Work CommunicatorImpl::run(Call&& call, Mode mode) {
  if (!may_take_fast_path(call)) return run(std::move(call), mode, {});
  return run_plain(
      {call.collective, call.input.whole(), call.output.whole(), call.reduction, call.root}, mode);
}

Work CommunicatorImpl::run(Call&& call, Mode mode, std::unique_lock<std::mutex> turn) {
  const ReserveScope reserve;
  const auto start = [&](CollectiveRequest& request) {
    const Call& own = request.validated.call;
    turn ? sign_again(request.validated) : validate_or_reject(request.validated, mode);
    if (own.timeout) request.deadline = Deadline(*own.timeout);
    collectives_.submit(request, std::move(turn));
    if (mode == Mode::async) collectives_.linger(request);
  };
  return launch<CollectiveRequest>(mode, start, std::move(call));
}

void CommunicatorImpl::run_rejected(Collective collective, const std::string& reason, Mode mode) {
  const ReserveScope reserve;
  const auto start = [&](CollectiveRequest& request) {
    reject(request.validated, reason);
    collectives_.submit(request);
  };
  try {
    launch<CollectiveRequest>(mode, start, Call{collective});
  } catch (const Error&) {
    // The bad argument is the better thing to report. A fault shows again in the next call.
  }
}

Work CommunicatorImpl::send(Array input, int destination, std::int64_t tag, Mode mode) {
  const ReserveScope reserve;
  if (mode == Mode::async && !closed()) require_reserve();
  validate_array(input, "input");
  validate_rank(destination, size(), "the destination");
  const auto start = [&](Transfer& transfer) { p2p_.send(transfer); };
  return launch<Transfer>(mode, start, std::move(input), destination, tag);
}

Work CommunicatorImpl::recv(Array output, int source, std::int64_t tag, Mode mode) {
  const ReserveScope reserve;
  if (mode == Mode::async && !closed()) require_reserve();
  validate_array(output, "output");
  validate_writable(output);
  if (source != any_source) validate_rank(source, size(), "the source");
  const auto start = [&](Transfer& transfer) { p2p_.receive(transfer); };
  return launch<Transfer>(mode, start, std::move(output), source, tag);
}

void CommunicatorImpl::mark_awaited(const Work& work) {
  work.impl_->require_own_process();
  const ReserveScope reserve;
  work.request_->queue->time_in_background(*work.request_);
}

Timeout CommunicatorImpl::still_waiting(const Work& work, Seconds waited) {
  const ErrorState& error_state = work.impl_->error_state_;
  const std::vector<int> ranks = work.request_->queue->awaited_ranks(*work.request_);
  return Timeout(concat("the call is still going after ", waited.count(), " s",
                        ranks.empty() ? "" : ", waiting for " + error_state.name(ranks)),
                 error_state.ids_of(ranks));
}

void CommunicatorImpl::abort(const std::string& what) {
  if (inherited() || closed()) return;
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  error_state_.report_own(what);
  fail_all();
}

void CommunicatorImpl::fail_all() {
  collectives_.fail_all();
  p2p_.fail_all();
  flush_fault();
}

// The caller may exit on the error, and remote ranks would then blame it.
void CommunicatorImpl::flush_fault() {
  if (error_state_.broken() && error_state_.propagator() != nullptr && !closed())
    error_state_.propagator()->flush();
}

void CommunicatorImpl::close(bool failing) {
  if (inherited() || closed()) return;
  const ReserveScope reserve;
  if (failing && !(collectives_.idle() && p2p_.idle())) abort("left with an exception");
  std::unique_lock lock(lifecycle_mutex_);
  const auto children = children_;
  lock.unlock();
  for (const auto& child : children) child->close(failing);
  collectives_.close();
  attend(p2p_, [&] {
    p2p_.close();
    return true;
  });
  for (ProgressQueue* queue : queues()) {
    attend(*queue, [&] { return queue->drive_until_idle(); });
  }
  const bool broken = error_state_.broken();
  leave();
  services_->await_stop(broken);
}

}  // namespace closeranks::internal
