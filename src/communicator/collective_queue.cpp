#include "communicator/collective_queue.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {

void CollectiveQueue::submit(CollectiveRequest& request) {
  const std::lock_guard lock(mutex_);
  admit(request);
  if (closed_) return finish(request, closed_error());
  (first_ == nullptr ? first_ : last_->next) = &request;
  last_ = &request;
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
  if (first_ == nullptr || (exchange_.running() && !exchange_.can_resume())) return false;
  stalled_since_ = kNever;
  try {
    if (exchange_.running()) {
      if (exchange_.resume()) finish_first();
    } else if (health_.broken()) {
      fail_all_locked();
    } else {
      exchange_.begin(first_->signed_call);
    }
  } catch (const Mismatch&) {
    exchange_.abandon();
    finish_first(std::current_exception());
  } catch (const std::exception& error) {
    health_.report_own(
        concat("failed in ", first_->signed_call.call.traits().name, ": ", error.what()));
    fail_all_locked();
  }
  return true;
}

TimePoint CollectiveQueue::supervise(TimePoint now) {
  const std::lock_guard lock(mutex_);
  if (first_ == nullptr) return kNever;
  // Bad news is read before the flags. A rank that finished this call and then left had seen all
  // arrive, so we see that too, and its leaving fails nothing.
  const std::vector<int> gone = health_.all_gone();
  const bool broken = health_.broken();
  if (!exchange_.running() || exchange_.can_resume()) return now;

  if (!broken && !gone.empty()) health_.report_gone(gone, first_->signed_call.call.traits().name);
  if (!broken && gone.empty()) {
    const TimePoint deadline = check_deadlines(now);
    if (deadline != kNever) return deadline;
  }
  fail_all_locked();
  return kNever;
}

/// Returns the next deadline, or kNever after reporting a timeout.
TimePoint CollectiveQueue::check_deadlines(TimePoint now) {
  stalled_since_ = std::min(stalled_since_, now);
  const CollectiveRequest* earliest = first_;
  TimePoint deadline = first_->deadline;
  if (deadline == kNever) deadline = after(stalled_since_, health_.timeout());
  for (const auto* request = first_->next; request != nullptr; request = request->next) {
    if (request->deadline >= deadline) continue;
    earliest = request;
    deadline = request->deadline;
  }
  if (now < deadline) return deadline;
  const std::vector<int> absent = slots_.absent();
  if (absent.empty()) return now;
  const Call& call = earliest->signed_call.call;
  health_.report_timeout(absent, call.traits().name, call.timeout.value_or(health_.timeout()));
  return kNever;
}

std::vector<int> CollectiveQueue::awaited_ranks(const Request& /*request*/) {
  const std::lock_guard lock(mutex_);
  return slots_.absent();
}

void CollectiveQueue::fail_all() {
  const std::lock_guard lock(mutex_);
  fail_all_locked();
}

void CollectiveQueue::fail_all_locked() {
  exchange_.abandon();
  while (first_ != nullptr) finish_first(health_.error());
}

void CollectiveQueue::finish_first(std::exception_ptr error) {
  CollectiveRequest& request = *std::exchange(first_, first_->next);
  finish(request, std::move(error));
}

}  // namespace closeranks::internal
