#include "communicator/collective_queue.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {

namespace {

constexpr std::chrono::milliseconds kPollInterval{1};

}  // namespace

CollectiveQueue::CollectiveQueue(const Roster& roster, const Topology& topology, Segment& segment,
                                 Health& health, Isa isa)
    : Activity(Endpoint::get().doorbell()),
      notices_(segment.notices),
      health_(health),
      courier_(roster.links, roster.id),
      exchange_(segment.slots, courier_, topology, roster.members, isa),
      shortcut_(segment.slots, isa, topology.hosts() == 1) {}

bool CollectiveQueue::try_shortcut(const Array& input, const Array& output, Reduction reduction,
                                   std::unique_lock<std::mutex>& turn) {
  turn = std::unique_lock(mutex_);
  if (first_ == nullptr && !closed_ && !health_.broken() &&
      shortcut_.applies(input, output, reduction.op)) {
    retaking_ = !shortcut_.attempt(input, output, reduction);
    return !retaking_;
  }
  turn.unlock();
  return false;
}

void CollectiveQueue::submit(CollectiveRequest& request, std::unique_lock<std::mutex> turn) {
  if (!turn) turn = std::unique_lock(mutex_);
  for (CollectiveRequest* next = &request; next != nullptr;) {
    CollectiveRequest& added = *std::exchange(next, next->next);
    admit(added);
    if (closed_) {
      finish(added, closed_error());
      continue;
    }
    (first_ == nullptr ? first_ : last_->next) = &added;
    last_ = &added;
  }
  if (first_ == &request) advance_locked();
}

void CollectiveQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

bool CollectiveQueue::advance() {
  const std::lock_guard lock(mutex_);
  return advance_locked();
}

bool CollectiveQueue::advance_locked() {
  if (first_ == nullptr) return false;
  if (exchange_.running() && !exchange_.can_resume()) {
    if (!exchange_.spans_hosts() || !courier_.poll()) return false;
    notices_.post_traffic();
    stalled_since_ = kNever;
    if (!exchange_.can_resume()) return true;
  }
  stalled_since_ = kNever;
  std::exception_ptr mismatch;
  try {
    if (!run_first()) return true;
  } catch (const Mismatch&) {
    mismatch = std::current_exception();
  } catch (const std::exception& error) {
    health_.report_own(
        concat("failed in ", first_->signed_call.call.traits().name, ": ", error.what()));
    fail_all_locked();
    return true;
  }
  exchange_.end(true);
  const std::uint64_t call = exchange_.call_number();
  if (exchange_.spans_hosts()) notices_.post_progress({call, call});
  do {
    finish_first(mismatch);
  } while (mismatch && first_ != nullptr && first_->continues_batch);
  return true;
}

/// True if the first request's call has finished.
bool CollectiveQueue::run_first() {
  health_.refresh();
  const std::uint64_t call = exchange_.call_number();
  const Liaison* liaison = health_.liaison();
  // After the shortcut, peers may have finished this very call, and the fault be about their next.
  const bool refused = !std::exchange(retaking_, false) && health_.broken();
  if (exchange_.running() ? liaison != nullptr && liaison->doomed(call) : refused) {
    fail_all_locked();
    return false;
  }
  if (exchange_.running()) return exchange_.resume();
  if (liaison != nullptr) notices_.post_progress({call + 1, call});
  return exchange_.begin(first_->signed_call);
}

// A neighbour that has gone had not finished the call, if this rank is still waiting. A remote
// rank may have, so it counts only if something is still needed from it.
std::vector<int> CollectiveQueue::still_needed(std::vector<int> gone) const {
  if (gone.empty()) return gone;
  const std::vector<int> awaited = courier_.awaited();
  std::erase_if(gone, [&](int rank) {
    return !exchange_.topology().is_neighbour(rank) &&
           std::ranges::find(awaited, rank) == awaited.end();
  });
  return gone;
}

TimePoint CollectiveQueue::supervise(TimePoint now) {
  const std::lock_guard lock(mutex_);
  if (first_ == nullptr) return kNever;
  // Bad news is read before the flags and the links. A rank that finished this call and then left
  // had done its part, so we see that too, and its leaving fails nothing.
  health_.refresh();
  std::vector<int> gone = health_.all_gone();
  const bool broken = health_.broken();
  if (!exchange_.running() || exchange_.can_resume()) return now;

  gone = still_needed(std::move(gone));
  if (!broken && !gone.empty()) health_.report_gone(gone, first_->signed_call.call.traits().name);
  if (!broken && gone.empty()) {
    const TimePoint deadline = check_deadlines(now);
    if (deadline != kNever)
      return courier_.must_be_polled() ? std::min(deadline, now + kPollInterval) : deadline;
  }
  fail_all_locked();
  return kNever;
}

void CollectiveQueue::arm(Sleepers kind) {
  const std::lock_guard lock(mutex_);
  exchange_.slots().arm(kind);
  courier_.arm(kind);
}

/// Returns the next deadline, or kNever after reporting a timeout.
TimePoint CollectiveQueue::check_deadlines(TimePoint now) {
  // This rank may be waiting for a neighbour whose transfer is long but moving.
  const std::uint64_t traffic = notices_.traffic();
  stalled_since_ =
      std::exchange(traffic_seen_, traffic) == traffic ? std::min(stalled_since_, now) : now;
  const CollectiveRequest* earliest = first_;
  TimePoint deadline = first_->deadline;
  if (deadline == kNever) deadline = after(stalled_since_, health_.timeout());
  for (const auto* request = first_->next; request != nullptr; request = request->next) {
    if (request->deadline >= deadline) continue;
    earliest = request;
    deadline = request->deadline;
  }
  if (now < deadline) return deadline;
  std::vector<int> absent = exchange_.awaited();
  if (absent.empty()) return now;
  // Across hosts, the rank that this one waits for may itself be waiting for another.
  if (Liaison* liaison = health_.liaison()) {
    const auto answer = liaison->find_absent(exchange_.call_number(), now);
    if (!answer) return now + 5 * kPollInterval;
    if (!answer->empty()) absent = *answer;
  }
  const Call& call = earliest->signed_call.call;
  health_.report_timeout(absent, call.traits().name, call.timeout.value_or(health_.timeout()));
  return kNever;
}

std::vector<int> CollectiveQueue::awaited_ranks(const Request& /*request*/) {
  const std::lock_guard lock(mutex_);
  return exchange_.awaited();
}

void CollectiveQueue::fail_all() {
  const std::lock_guard lock(mutex_);
  fail_all_locked();
}

void CollectiveQueue::fail_all_locked() {
  exchange_.end(false);
  while (first_ != nullptr) finish_first(health_.error());
}

void CollectiveQueue::finish_first(std::exception_ptr error) {
  CollectiveRequest& request = *std::exchange(first_, first_->next);
  finish(request, std::move(error));
}

}  // namespace closeranks::internal
