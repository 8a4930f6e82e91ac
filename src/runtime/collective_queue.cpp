#include "runtime/collective_queue.hpp"

#include <algorithm>

#include "base/memory_reserve.hpp"
#include "base/text.hpp"
#include "base/tuning.hpp"
#include "closeranks/errors.hpp"
#include "collectives/coalescing.hpp"
#include "collectives/staging.hpp"

namespace closeranks::internal {

namespace {

constexpr std::chrono::milliseconds kTimeToAnswerPing{500};

}  // namespace

CollectiveQueue::CollectiveQueue(const Roster& roster, const Topology& topology, Segment& segment,
                                 Health& health, Isa isa)
    : Activity(Endpoint::get().doorbell(), roster.id),
      elastic_(roster.elastic),
      notices_(segment.notices),
      health_(health),
      courier_(roster.links, roster.id),
      exchange_(segment.slots, courier_, topology, roster.members, isa, elastic_),
      // A trace needs the times of every call.
      shortcut_(segment.slots, segment.notices, exchange_.offering(), isa,
                topology.hosts() == 1 && !log().traced()) {}

bool CollectiveQueue::try_shortcut(const PlainCall& call, std::unique_lock<std::mutex>& turn) {
  turn = std::unique_lock(mutex_);
  if (first_ == nullptr && !closed_ && !health_.broken() && shortcut_.applies(call)) {
    retaking_ = !shortcut_.attempt(call);
    if (retaking_) return false;
    ledger_.conclude();
    // In a broadcast only the root's input counts, and the output is always as large.
    log_shortcut(call.collective,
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
    admit(added, CallRecord::of(added.signed_call.call, exchange_.rank()), !added.continues_batch);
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
  if (exchange_.spans_hosts()) return;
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
  exchange_.free_memory();
  undo_.free_memory();
}

bool CollectiveQueue::advance() {
  const std::lock_guard lock(mutex_);
  return advance_locked();
}

bool CollectiveQueue::advance_locked() {
  if (first_ == nullptr) return false;
  if (ledger_.sealed()) return settle(false);
  if (exchange_.running() && !exchange_.can_resume()) {
    if (!exchange_.spans_hosts() || !courier_.poll()) return false;
    notices_.post_traffic();
    stalled_since_ = kNever;
    if (!exchange_.can_resume()) return true;
  }
  stalled_since_ = kNever;
  if (must_stop()) {
    stop();
  } else if (run_current() && commit()) {
    conclude();
  }
  return true;
}

bool CollectiveQueue::must_stop() {
  health_.refresh();
  // After the shortcut, peers may have finished this very call, and the fault be about their next.
  const bool refused = !std::exchange(retaking_, false) && health_.broken();
  if (!exchange_.running()) return refused;
  return exchange_.spans_hosts() && health_.liaison()->doomed(exchange_.call_number());
}

/// True if the first request, with all its batch, has its result; or if the vote has ended.
bool CollectiveQueue::run_current() {
  const bool resuming = exchange_.running();
  const std::uint64_t call = exchange_.call_number() + (resuming ? 0 : 1);
  Pack* const pack = current_->signed_call.pack.get();
  Undo* const undo = elastic_ ? &undo_ : nullptr;
  const ReserveScope reserve;
  try {
    if (!resuming && exchange_.spans_hosts()) notices_.post_progress({call, call - 1});
    if (!resuming && pack != nullptr) {
      if (elastic_) undo_.reserve(pack->room(exchange_.size()));
      pack->load();
    }
    if (!(resuming ? exchange_.resume()
                   : exchange_.begin(current_->signed_call, pack != nullptr ? nullptr : undo))) {
      return false;
    }
    if (pack != nullptr && !mismatch_) pack->unload(undo);
  } catch (const Mismatch&) {
    mismatch_ = std::current_exception();
  } catch (const std::exception& error) {
    health_.report_own(
        concat("failed in ", current_->signed_call.call.traits().name, ": ", describe(error)));
    // On one host the others may have concluded the call already.
    if (elastic_ && resuming && !exchange_.spans_hosts() && !exchange_.last_step_due())
      health_.seat().resign();
    exchange_.end(false);
    return false;
  }
  exchange_.end(true);
  if (mismatch_ || current_->next == nullptr || !current_->next->continues_batch) return true;
  current_ = current_->next;
  return false;
}

/// True if the call may end now.
bool CollectiveQueue::commit() {
  if (!elastic_ || ledger_.in_doubt()) return true;
  ledger_.prepare();
  if (exchange_.spans_hosts()) {
    exchange_.begin_vote();
    return false;
  }
  if (!health_.broken()) return true;
  stop();
  return false;
}

void CollectiveQueue::conclude() {
  ledger_.conclude();
  undo_.forget();
  const std::uint64_t call = exchange_.call_number();
  if (exchange_.spans_hosts()) notices_.post_progress({call, call});
  do {
    finish_first(mismatch_);
  } while (first_ != nullptr && first_->continues_batch);
  mismatch_ = nullptr;
}

// A neighbour that has gone had not finished the call, if this rank is still waiting. A remote
// rank may have, so it counts only if something is still needed from it.
std::vector<int> CollectiveQueue::still_needed(std::vector<int> gone) {
  if (gone.empty()) return gone;
  const std::vector<int> awaited = courier_.awaited();
  std::erase_if(gone, [&](int rank) {
    return !exchange_.topology().is_neighbour(rank) &&
           std::ranges::find(awaited, rank) == awaited.end();
  });
  return gone;
}

TimePoint CollectiveQueue::supervise(TimePoint now, Request* /*awaited*/) {
  const std::lock_guard lock(mutex_);
  if (first_ == nullptr) return kNever;
  if (ledger_.sealed()) return await_verdict(now);
  // Bad news is read before the flags and the links. A rank that finished this call and then left
  // had done its part, so we see that too, and its leaving fails nothing.
  health_.refresh();
  std::vector<int> gone = health_.all_gone();
  const bool broken = health_.broken();
  if (!exchange_.running() || exchange_.can_resume()) return now;

  gone = still_needed(std::move(gone));
  const char* name = first_->signed_call.call.traits().name;
  if (!broken && !gone.empty()) health_.report_gone(gone, name);
  if (health_.out_of_descriptors() && !broken) health_.report_unlinked(courier_.awaited(), name);
  if (!broken && gone.empty()) {
    const TimePoint deadline = check_deadlines(now);
    if (deadline != kNever)
      return courier_.must_be_polled() ? std::min(deadline, now + kPollInterval) : deadline;
  }
  stop();
  return first_ == nullptr ? kNever : now;
}

void CollectiveQueue::arm(Sleepers kind) {
  const std::lock_guard lock(mutex_);
  exchange_.slots().arm(kind);
  courier_.arm(kind);
}

void CollectiveQueue::note_stall(TimePoint now) {
  if (stalled_since_ != kNever) return;
  stalled_since_ = now;
  stall_deadline_ = Deadline(health_.timeout());
}

/// Returns the next deadline, or kNever after reporting a timeout.
TimePoint CollectiveQueue::check_deadlines(TimePoint now) {
  // This rank may be waiting for a neighbour whose transfer is long but moving.
  const std::uint64_t traffic = notices_.traffic();
  if (std::exchange(traffic_seen_, traffic) != traffic) stalled_since_ = kNever;
  note_stall(now);
  const CollectiveRequest* earliest = first_;
  Deadline deadline = first_->deadline ? first_->deadline : stall_deadline_;
  if (!timed_.empty() && timed_.front()->deadline < deadline) {
    earliest = timed_.front();
    deadline = earliest->deadline;
  }
  if (const TimePoint due = deadline.when(); now < due) return due;
  std::vector<int> absent = exchange_.awaited();
  if (absent.empty()) return now;
  if (exchange_.spans_hosts()) absent = find_culprits(absent, now);
  if (absent.empty()) return now + 5 * kPollInterval;
  const Call& call = earliest->signed_call.call;
  health_.report_timeout(absent, call.traits().name, call.timeout.value_or(health_.timeout()));
  return kNever;
}

/// Across hosts, the ranks that this one waits for may themselves be waiting for another. Empty
/// while it is too early to say.
std::vector<int> CollectiveQueue::find_culprits(const std::vector<int>& awaited, TimePoint now) {
  if (pinged_at_ == kNever || pinged_at_ < stalled_since_) {
    pinged_at_ = now;
    health_.ping(awaited);
  }
  const auto absent = health_.liaison()->find_absent(exchange_.call_number(), now);
  if (!absent || !absent->empty()) return absent.value_or(std::vector<int>());
  // All are in the call, so one has frozen. Whoever waits for that one is about to name it.
  if (now < pinged_at_ + kTimeToAnswerPing) return {};
  const std::vector<int> quiet = health_.quiet_since(pinged_at_, awaited);
  return quiet.empty() && now > pinged_at_ + 4 * kTimeToAnswerPing ? awaited : quiet;
}

std::vector<int> CollectiveQueue::awaited_ranks(const Request& /*request*/) {
  const std::lock_guard lock(mutex_);
  return exchange_.awaited();
}

Snapshot CollectiveQueue::snapshot() {
  const std::lock_guard lock(mutex_);
  if (first_ == nullptr) return {log().last_calls(), {}};
  PendingCall pending{first_->entry.record, first_->entry.background, stalled_since_};
  for (const auto* request = first_->next; request != nullptr; request = request->next) {
    ++pending.more;
  }
  pending.awaits_verdict = ledger_.sealed();
  if (exchange_.running()) pending.awaited = exchange_.awaited();
  if (exchange_.running() && exchange_.spans_hosts()) {
    pending.exchange_number = exchange_.call_number();
  }
  return {log().last_calls(), {std::move(pending)}};
}

void CollectiveQueue::finish_first(std::exception_ptr error) {
  CollectiveRequest& request = *std::exchange(first_, first_->next);
  current_ = first_;
  if (!error && request.signed_call.staging) request.signed_call.staging->write_outputs();
  if (!timed_.empty() && timed_.front() == &request) timed_.pop_front();
  finish(request, std::move(error));
}

}  // namespace closeranks::internal
