#include "runtime/collective_queue.hpp"

#include <thread>

#include "base/log.hpp"
#include "base/memory_reserve.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/coalescing.hpp"
#include "collectives/temporary_outputs.hpp"

namespace closeranks::internal {

CollectiveQueue::CollectiveQueue(const Group& group, const Topology& topology, Segment& segment,
                                 ErrorState& error_state, Isa isa, const Sizing& sizing)
    : ProgressQueue(Endpoint::get().doorbell(), group.id),
      control_block_(segment.control_block),
      error_state_(error_state),
      net_(group.links, group.id),
      context_(segment.slots, net_, topology, group.members, isa, group.elastic),
      // A trace needs the times of every call.
      fast_path_(context_, segment.control_block, !log().traced()),
      watchdog_(error_state, control_block_, context_, net_),
      commit_(group, error_state),
      oversubscribed_(sizing.oversubscribed),
      log_name_(group.is_root || !logging(LogLevel::debug)
                    ? ""
                    : concat(" in subgroup ", group.id.communicator % 10'000)) {
  context_.copy_engine().tune(sizing.stream_from, sizing.threads);
}

bool CollectiveQueue::try_fast_path(const PlainCall& call, std::unique_lock<std::mutex>& turn) {
  turn = std::unique_lock(mutex_);
  if (first_ == nullptr && !closed_ && !error_state_.broken() && fast_path_.applies(call)) {
    SpinWait spin(SpinWait::Role::foreground);
    retaking_ = !fast_path_.attempt(call, spin);
    record_wait(spin);
    if (retaking_) return false;
    commit_.commit_fast_path();
    // In a broadcast only the root's input counts, and the output is always as large.
    const Array& sized = call.collective == Collective::broadcast ? call.output : call.input;
    log_algorithm(record_fast_path(call.collective, sized));
    return true;
  }
  turn.unlock();
  return false;
}

void CollectiveQueue::submit(CollectiveRequest& request, std::unique_lock<std::mutex> turn) {
  if (!turn) turn = std::unique_lock(mutex_);
  for (CollectiveRequest* next = &request; next != nullptr;) {
    CollectiveRequest& added = *std::exchange(next, next->next);
    admit(added, CallRecord::of(added.validated.call, context_.rank()), !added.continues_batch);
    if (closed_) {
      finish(added, closed_error());
      continue;
    }
    (first_ == nullptr ? first_ : last_->next) = &added;
    last_ = &added;
    watchdog_.add(added);
  }
  if (first_ != &request) return;
  current_ = first_;
  advance_locked();
}

void CollectiveQueue::linger(const CollectiveRequest& request) {
  if (context_.spans_hosts()) return;
  const std::lock_guard lock(mutex_);
  SpinWait spin(SpinWait::Role::background);
  Slots& slots = context_.slots();
  // The caller's own steps count against the time too.
  while (first_ == &request && !spin.expire() &&
         (advance_locked() ||
          spin.pause(slots.absent_rank_needs_cpu(), [&] { return slots.all_arrived(); }))) {
  }
}

ProgressQueue::Outlook CollectiveQueue::outlook() {
  const std::lock_guard lock(mutex_);
  if (!context_.running()) return {};
  Slots& slots = context_.slots();
  if (slots.all_arrived()) return {oversubscribed_ && context_.spans_hosts()};
  // Across hosts the links must be polled meanwhile.
  if (context_.spans_hosts()) return {oversubscribed_ || slots.absent_rank_needs_cpu()};
  return {slots.absent_rank_needs_cpu(), &slots.awaited_flag(), slots.step()};
}

Algorithm CollectiveQueue::last_algorithm() {
  const std::lock_guard lock(mutex_);
  return context_.algorithm();
}

void CollectiveQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

void CollectiveQueue::free_memory() {
  const std::lock_guard lock(mutex_);
  context_.free_memory();
  if (Undo* undo = commit_.undo()) undo->free_memory();
}

bool CollectiveQueue::advance() {
  const std::lock_guard lock(mutex_);
  return advance_locked();
}

bool CollectiveQueue::advance_locked() {
  if (first_ == nullptr) return false;
  if (commit_.sealed()) return settle(false);
  if (context_.running() && !context_.can_resume()) {
    if (!context_.spans_hosts() || !net_.poll()) return false;
    control_block_.post_traffic();
    watchdog_.note_progress();
    if (!context_.can_resume()) return true;
  }
  watchdog_.note_progress();
  if (must_stop()) {
    stop();
  } else if (run_current()) {
    prepare();
  }
  return true;
}

bool CollectiveQueue::must_stop() {
  error_state_.refresh();
  // After the fast path, peers may have finished this very call, and the fault be about their next.
  const bool refused = !retaking_ && error_state_.broken();
  if (!context_.running()) return refused;
  return context_.spans_hosts() &&
         error_state_.propagator()->failed_remotely(context_.call_number());
}

/// True if the first request, with all its batch, has its result; or if the vote has ended.
bool CollectiveQueue::run_current() {
  const bool resuming = context_.running();
  const bool published = std::exchange(retaking_, false) || resuming;
  const std::uint64_t call = context_.call_number() + (resuming ? 0 : 1);
  CoalescedCall* const pack = current_->validated.coalesced.get();
  Undo* const undo = commit_.undo();
  const ReserveScope reserve;
  try {
    if (!resuming && context_.spans_hosts()) control_block_.post_progress({call, call - 1});
    if (!resuming && pack != nullptr) {
      if (undo != nullptr) undo->reserve(pack->room(context_.size()));
      pack->load();
    }
    if (!(resuming ? context_.resume()
                   : context_.begin(current_->validated, pack != nullptr ? nullptr : undo))) {
      return false;
    }
    if (pack != nullptr && !mismatch_) pack->unload(undo);
  } catch (const Mismatch&) {
    mismatch_ = std::current_exception();
  } catch (const std::exception& error) {
    error_state_.report_own(
        concat("failed in ", current_->validated.call.traits().name, ": ", describe(error)));
    // On one host the others may have committed the call already.
    if (undo != nullptr && published && !context_.spans_hosts() && !context_.last_step_due())
      error_state_.membership().abstain();
    context_.end(false);
    return false;
  }
  context_.end(true);
  if (!commit_.voting()) log_algorithm(current_->entry.record);
  if (mismatch_ || current_->next == nullptr || !current_->next->continues_batch) return true;
  current_ = current_->next;
  return false;
}

void CollectiveQueue::log_algorithm(const CallRecord& record) {
  if (!logging(LogLevel::debug) || record.internal()) [[likely]]
    return;
  write_log_line(LogLevel::debug, concat("rank ", context_.member(context_.rank()), log_name_, ": ",
                                         record.text(), ": ", name_of(context_.algorithm())));
}

void CollectiveQueue::prepare() {
  switch (commit_.prepare(context_.spans_hosts())) {
    case TwoPhaseCommit::Next::commit:
      return commit();
    case TwoPhaseCommit::Next::vote:
      return context_.begin_commit_barrier();
    case TwoPhaseCommit::Next::stop:
      return stop();
  }
}

void CollectiveQueue::commit() {
  commit_.commit();
  const std::uint64_t call = context_.call_number();
  if (context_.spans_hosts()) control_block_.post_progress({call, call});
  do {
    finish_first(mismatch_);
  } while (first_ != nullptr && first_->continues_batch);
  mismatch_ = nullptr;
}

TimePoint CollectiveQueue::supervise(TimePoint now, Request* /*awaited*/) {
  const std::lock_guard lock(mutex_);
  if (first_ == nullptr) return kNever;
  if (commit_.sealed()) {
    const TimePoint deadline = watchdog_.decision_deadline(*first_, now);
    return settle(now >= deadline) || now >= deadline ? kNever : deadline;
  }
  // Faults are read before the peers' data. If a rank finished this call and then left, its data is
  // seen too, and its leaving fails nothing.
  error_state_.refresh();
  std::vector<int> gone = error_state_.all_gone();
  const bool broken = error_state_.broken();
  if (!context_.running() || context_.can_resume()) return now;
  const TimePoint due = broken ? kNever : watchdog_.check(*first_, std::move(gone), now);
  if (due != kNever) return due;
  stop();
  return first_ == nullptr ? kNever : now;
}

void CollectiveQueue::arm(Sleepers kind) {
  const std::lock_guard lock(mutex_);
  context_.slots().arm(kind);
  net_.arm(kind);
}

std::vector<int> CollectiveQueue::awaited_ranks(const Request& /*request*/) {
  const std::lock_guard lock(mutex_);
  return context_.awaited();
}

Snapshot CollectiveQueue::snapshot() {
  const std::lock_guard lock(mutex_);
  if (first_ == nullptr) return {log().last_calls(), {}};
  PendingCall pending{first_->entry.record, first_->entry.background, watchdog_.stalled_since()};
  for (const auto* request = first_->next; request != nullptr; request = request->next) {
    ++pending.more;
  }
  pending.awaits_decision = commit_.sealed();
  if (context_.running()) pending.awaited = context_.awaited();
  if (context_.running() && context_.spans_hosts()) {
    pending.call_number = context_.call_number();
  }
  return {log().last_calls(), {std::move(pending)}};
}

void CollectiveQueue::fail_all() {
  constexpr std::chrono::seconds kDecisionAfterAbort{1};
  const Deadline give_up(kDecisionAfterAbort);
  std::unique_lock lock(mutex_);
  seal();
  while (!settle(true)) {
    if (give_up.passed()) error_state_.membership().abstain();
    lock.unlock();
    std::this_thread::sleep_for(CollectiveWatchdog::kPollInterval);
    lock.lock();
  }
}

void CollectiveQueue::report_failure(const std::exception& error) {
  error_state_.report_own(concat("failed in a collective: ", describe(error)));
}

std::optional<std::uint64_t> CollectiveQueue::try_seal() {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) seal();
  return commit_.sealed_count();
}

void CollectiveQueue::stop() {
  seal();
  settle(false);
}

// The fault has been posted, so a last step that is not complete now was complete for nobody.
void CollectiveQueue::seal() {
  if (commit_.sealed()) return;
  const bool has_result = commit_.undo() != nullptr && !context_.spans_hosts() &&
                          context_.running() && context_.can_resume() && run_current();
  context_.end(false);
  commit_.seal(has_result);
}

/// Ends all requests, or returns false if they must wait for the commit decision.
bool CollectiveQueue::settle(bool waited_enough) {
  using Decision = TwoPhaseCommit::Decision;
  if (first_ == nullptr) return true;
  const Decision decision = commit_.decide(waited_enough);
  if (decision == Decision::pending) return false;
  if (decision == Decision::commit) commit();
  while (first_ != nullptr)
    finish_first(decision == Decision::unknown ? error_state_.eviction() : error_state_.error());
  return true;
}

void CollectiveQueue::finish_first(std::exception_ptr error) {
  CollectiveRequest& request = *std::exchange(first_, first_->next);
  current_ = first_;
  if (!error && request.validated.temporary_outputs)
    request.validated.temporary_outputs->write_outputs();
  watchdog_.remove(request);
  finish(request, std::move(error));
}

}  // namespace closeranks::internal
