// How a CollectiveQueue ends its calls once the communicator is broken.

#include <algorithm>
#include <thread>

#include "base/text.hpp"
#include "runtime/collective_queue.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kDecisionAfterAbort{1};

}  // namespace

void CollectiveQueue::fail_all() {
  const Deadline give_up(kDecisionAfterAbort);
  std::unique_lock lock(mutex_);
  seal();
  while (!settle(true)) {
    if (give_up.passed()) error_state_.membership().abstain();
    lock.unlock();
    std::this_thread::sleep_for(kPollInterval);
    lock.lock();
  }
}

void CollectiveQueue::report_failure(const std::exception& error) {
  error_state_.report_own(concat("failed in a collective: ", describe(error)));
}

std::optional<std::uint64_t> CollectiveQueue::try_seal() {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) seal();
  const std::int64_t prepared = sealed_with_.load();
  return prepared < 0 ? std::nullopt : std::optional<std::uint64_t>(prepared);
}

void CollectiveQueue::stop() {
  seal();
  settle(false);
}

// The fault has been posted, so a last step that is not complete now was complete for nobody.
void CollectiveQueue::seal() {
  if (commit_state_.sealed()) return;
  if (elastic_ && !context_.spans_hosts() && context_.running() && context_.can_resume() &&
      run_current()) {
    commit_state_.prepare();
  }
  context_.end(false);
  ranks_lost_ = elastic_ && error_state_.fault().kind == Fault::Kind::lost;
  sealed_with_ = static_cast<std::int64_t>(commit_state_.seal());
}

/// Ends all requests, unless they must wait for the commit decision. A call that is sure to fail
/// waits too if ranks are lost, to learn which; this one may be among them.
bool CollectiveQueue::settle(bool waited_enough) {
  if (first_ == nullptr) return true;
  MembershipHandle& membership = error_state_.membership();
  if (!membership.settled() && (commit_state_.in_doubt() || (ranks_lost_ && !waited_enough))) {
    if (!std::exchange(agreement_started_, true)) membership.start_agreement(error_state_.fault());
    return false;
  }
  const std::optional<Outcome> decision = membership.decision_for(context_.rank());
  if (decision && commit_state_.committed_by(*decision)) commit();
  undo_.restore();
  const bool unknown = !decision && commit_state_.in_doubt();
  while (first_ != nullptr) finish_first(unknown ? error_state_.eviction() : error_state_.error());
  return true;
}

TimePoint CollectiveQueue::await_decision(TimePoint now) {
  note_stall(now);
  const TimePoint deadline = std::min(first_->deadline, stall_deadline_).when();
  return settle(now >= deadline) || now >= deadline ? kNever : deadline;
}

}  // namespace closeranks::internal
