// How a CollectiveQueue ends its calls once the communicator is broken.

#include <algorithm>
#include <thread>

#include "base/text.hpp"
#include "runtime/collective_queue.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kVerdictAfterAbort{1};

}  // namespace

void CollectiveQueue::fail_all() {
  const Deadline give_up(kVerdictAfterAbort);
  std::unique_lock lock(mutex_);
  seal();
  while (!settle(true)) {
    if (give_up.passed()) health_.seat().resign();
    lock.unlock();
    std::this_thread::sleep_for(kPollInterval);
    lock.lock();
  }
}

void CollectiveQueue::report_failure(const std::exception& error) {
  health_.report_own(concat("failed in a collective: ", describe(error)));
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
  if (ledger_.sealed()) return;
  if (elastic_ && !exchange_.spans_hosts() && exchange_.running() && exchange_.can_resume() &&
      run_current()) {
    ledger_.prepare();
  }
  exchange_.end(false);
  ranks_lost_ = elastic_ && health_.fault().kind == Fault::Kind::lost;
  sealed_with_ = static_cast<std::int64_t>(ledger_.seal());
}

/// Ends all requests, unless they must wait for the verdict. A call that is sure to fail waits too
/// if ranks are lost, to learn which; this one may be among them.
bool CollectiveQueue::settle(bool waited_enough) {
  if (first_ == nullptr) return true;
  Seat& seat = health_.seat();
  if (!seat.settled() && (ledger_.in_doubt() || (ranks_lost_ && !waited_enough))) {
    if (!std::exchange(convened_, true)) seat.convene(health_.fault());
    return false;
  }
  const std::optional<Outcome> verdict = seat.verdict_for(exchange_.rank());
  if (verdict && ledger_.upheld_by(*verdict)) conclude();
  undo_.restore();
  const bool unknown = !verdict && ledger_.in_doubt();
  while (first_ != nullptr) finish_first(unknown ? health_.eviction() : health_.error());
  return true;
}

TimePoint CollectiveQueue::await_verdict(TimePoint now) {
  note_stall(now);
  const TimePoint deadline = std::min(first_->deadline, stall_deadline_).when();
  return settle(now >= deadline) || now >= deadline ? kNever : deadline;
}

}  // namespace closeranks::internal
