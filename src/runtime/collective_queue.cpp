#include "runtime/collective_queue.hpp"

#include <algorithm>

#include "base/memory_reserve.hpp"
#include "base/text.hpp"
#include "base/tuning.hpp"
#include "closeranks/errors.hpp"
#include "collectives/coalescing.hpp"
#include "collectives/temporary_outputs.hpp"

namespace closeranks::internal {

namespace {

constexpr std::chrono::milliseconds kTimeToAnswerPing{500};

}  // namespace

CollectiveQueue::CollectiveQueue(const Group& group, const Topology& topology, Segment& segment,
                                 ErrorState& error_state, Isa isa)
    : ProgressQueue(Endpoint::get().doorbell(), group.id),
      elastic_(group.elastic),
      control_block_(segment.control_block),
      error_state_(error_state),
      net_(group.links, group.id),
      context_(segment.slots, net_, topology, group.members, isa, elastic_),
      // A trace needs the times of every call.
      fast_path_(segment.slots, segment.control_block, context_.adaptive_copy(), isa,
                 topology.hosts() == 1 && !log().traced()) {}

bool CollectiveQueue::try_fast_path(const PlainCall& call, std::unique_lock<std::mutex>& turn) {
  turn = std::unique_lock(mutex_);
  if (first_ == nullptr && !closed_ && !error_state_.broken() && fast_path_.applies(call)) {
    retaking_ = !fast_path_.attempt(call);
    if (retaking_) return false;
    commit_state_.commit();
    // In a broadcast only the root's input counts, and the output is always as large.
    log_fast_path(call.collective,
                  call.collective == Collective::broadcast ? call.output : call.input);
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
    if (!added.deadline) continue;
    while (!timed_.empty() && added.deadline < timed_.back()->deadline) timed_.pop_back();
    timed_.push_back(&added);
  }
  if (first_ != &request) return;
  current_ = first_;
  advance_locked();
}

void CollectiveQueue::linger(const CollectiveRequest& request) {
  if (context_.spans_hosts()) return;
  const TimePoint until = Clock::now() + tuning::kLingerFor;
  const std::lock_guard lock(mutex_);
  while (first_ == &request && Clock::now() < until) {
    if (!advance_locked()) cpu_relax();
  }
}

void CollectiveQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

void CollectiveQueue::free_memory() {
  const std::lock_guard lock(mutex_);
  context_.free_memory();
  undo_.free_memory();
}

bool CollectiveQueue::advance() {
  const std::lock_guard lock(mutex_);
  return advance_locked();
}

bool CollectiveQueue::advance_locked() {
  if (first_ == nullptr) return false;
  if (commit_state_.sealed()) return settle(false);
  if (context_.running() && !context_.can_resume()) {
    if (!context_.spans_hosts() || !net_.poll()) return false;
    control_block_.post_traffic();
    stalled_since_ = kNever;
    if (!context_.can_resume()) return true;
  }
  stalled_since_ = kNever;
  if (must_stop()) {
    stop();
  } else if (run_current() && prepare()) {
    commit();
  }
  return true;
}

bool CollectiveQueue::must_stop() {
  error_state_.refresh();
  // After the fast path, peers may have finished this very call, and the fault be about their next.
  const bool refused = !std::exchange(retaking_, false) && error_state_.broken();
  if (!context_.running()) return refused;
  return context_.spans_hosts() &&
         error_state_.propagator()->failed_remotely(context_.call_number());
}

/// True if the first request, with all its batch, has its result; or if the vote has ended.
bool CollectiveQueue::run_current() {
  const bool resuming = context_.running();
  const std::uint64_t call = context_.call_number() + (resuming ? 0 : 1);
  CoalescedCall* const pack = current_->validated.coalesced.get();
  Undo* const undo = elastic_ ? &undo_ : nullptr;
  const ReserveScope reserve;
  try {
    if (!resuming && context_.spans_hosts()) control_block_.post_progress({call, call - 1});
    if (!resuming && pack != nullptr) {
      if (elastic_) undo_.reserve(pack->room(context_.size()));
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
    if (elastic_ && resuming && !context_.spans_hosts() && !context_.last_step_due())
      error_state_.membership().abstain();
    context_.end(false);
    return false;
  }
  context_.end(true);
  if (mismatch_ || current_->next == nullptr || !current_->next->continues_batch) return true;
  current_ = current_->next;
  return false;
}

/// True if the call may end now.
bool CollectiveQueue::prepare() {
  if (!elastic_ || commit_state_.in_doubt()) return true;
  commit_state_.prepare();
  if (context_.spans_hosts()) {
    context_.begin_commit_barrier();
    return false;
  }
  if (!error_state_.broken()) return true;
  stop();
  return false;
}

void CollectiveQueue::commit() {
  commit_state_.commit();
  undo_.forget();
  const std::uint64_t call = context_.call_number();
  if (context_.spans_hosts()) control_block_.post_progress({call, call});
  do {
    finish_first(mismatch_);
  } while (first_ != nullptr && first_->continues_batch);
  mismatch_ = nullptr;
}

// A neighbour that has gone had not finished the call, if this rank is still waiting. A remote
// rank may have, so it counts only if something is still needed from it.
std::vector<int> CollectiveQueue::still_needed(std::vector<int> gone) {
  if (gone.empty()) return gone;
  const std::vector<int> awaited = net_.awaited();
  std::erase_if(gone, [&](int rank) {
    return !context_.topology().is_local(rank) && std::ranges::find(awaited, rank) == awaited.end();
  });
  return gone;
}

TimePoint CollectiveQueue::supervise(TimePoint now, Request* /*awaited*/) {
  const std::lock_guard lock(mutex_);
  if (first_ == nullptr) return kNever;
  if (commit_state_.sealed()) return await_decision(now);
  // Bad news is read before the flags and the links. A rank that finished this call and then left
  // had done its part, so we see that too, and its leaving fails nothing.
  error_state_.refresh();
  std::vector<int> gone = error_state_.all_gone();
  const bool broken = error_state_.broken();
  if (!context_.running() || context_.can_resume()) return now;

  gone = still_needed(std::move(gone));
  const char* name = first_->validated.call.traits().name;
  if (!broken && !gone.empty()) error_state_.report_gone(gone, name);
  if (error_state_.out_of_descriptors() && !broken)
    error_state_.report_unlinked(net_.awaited(), name);
  if (!broken && gone.empty()) {
    const TimePoint deadline = check_deadlines(now);
    if (deadline != kNever)
      return net_.must_be_polled() ? std::min(deadline, now + kPollInterval) : deadline;
  }
  stop();
  return first_ == nullptr ? kNever : now;
}

void CollectiveQueue::arm(Sleepers kind) {
  const std::lock_guard lock(mutex_);
  context_.slots().arm(kind);
  net_.arm(kind);
}

void CollectiveQueue::note_stall(TimePoint now) {
  if (stalled_since_ != kNever) return;
  stalled_since_ = now;
  stall_deadline_ = Deadline(error_state_.timeout());
}

/// Returns the next deadline, or kNever after reporting a timeout.
TimePoint CollectiveQueue::check_deadlines(TimePoint now) {
  // This rank may be waiting for a neighbour whose transfer is long but moving.
  const std::uint64_t traffic = control_block_.traffic();
  if (std::exchange(traffic_seen_, traffic) != traffic) stalled_since_ = kNever;
  note_stall(now);
  const CollectiveRequest* earliest = first_;
  Deadline deadline = first_->deadline ? first_->deadline : stall_deadline_;
  if (!timed_.empty() && timed_.front()->deadline < deadline) {
    earliest = timed_.front();
    deadline = earliest->deadline;
  }
  if (const TimePoint due = deadline.when(); now < due) return due;
  std::vector<int> absent = context_.awaited();
  if (absent.empty()) return now;
  if (context_.spans_hosts()) absent = find_culprits(absent, now);
  if (absent.empty()) return now + 5 * kPollInterval;
  const Call& call = earliest->validated.call;
  error_state_.report_timeout(absent, call.traits().name,
                              call.timeout.value_or(error_state_.timeout()));
  return kNever;
}

/// Across hosts, the ranks that this one waits for may themselves be waiting for another. Empty
/// while it is too early to say.
std::vector<int> CollectiveQueue::find_culprits(const std::vector<int>& awaited, TimePoint now) {
  if (pinged_at_ == kNever || pinged_at_ < stalled_since_) {
    pinged_at_ = now;
    error_state_.ping(awaited);
  }
  const auto absent = error_state_.propagator()->find_absent(context_.call_number(), now);
  if (!absent || !absent->empty()) return absent.value_or(std::vector<int>());
  // All are in the call, so one has frozen. Whoever waits for that one is about to name it.
  if (now < pinged_at_ + kTimeToAnswerPing) return {};
  const std::vector<int> quiet = error_state_.quiet_since(pinged_at_, awaited);
  return quiet.empty() && now > pinged_at_ + 4 * kTimeToAnswerPing ? awaited : quiet;
}

std::vector<int> CollectiveQueue::awaited_ranks(const Request& /*request*/) {
  const std::lock_guard lock(mutex_);
  return context_.awaited();
}

Snapshot CollectiveQueue::snapshot() {
  const std::lock_guard lock(mutex_);
  if (first_ == nullptr) return {log().last_calls(), {}};
  PendingCall pending{first_->entry.record, first_->entry.background, stalled_since_};
  for (const auto* request = first_->next; request != nullptr; request = request->next) {
    ++pending.more;
  }
  pending.awaits_decision = commit_state_.sealed();
  if (context_.running()) pending.awaited = context_.awaited();
  if (context_.running() && context_.spans_hosts()) {
    pending.call_number = context_.call_number();
  }
  return {log().last_calls(), {std::move(pending)}};
}

void CollectiveQueue::finish_first(std::exception_ptr error) {
  CollectiveRequest& request = *std::exchange(first_, first_->next);
  current_ = first_;
  if (!error && request.validated.temporary_outputs)
    request.validated.temporary_outputs->write_outputs();
  if (!timed_.empty() && timed_.front() == &request) timed_.pop_front();
  finish(request, std::move(error));
}

}  // namespace closeranks::internal
