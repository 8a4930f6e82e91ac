#include "runtime/collective_watchdog.hpp"

#include <algorithm>

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kTimeToAnswerPing{500};

}  // namespace

void CollectiveWatchdog::add(const CollectiveRequest& request) {
  if (!request.deadline) return;
  while (!timed_.empty() && request.deadline < timed_.back()->deadline) timed_.pop_back();
  timed_.push_back(&request);
}

TimePoint CollectiveWatchdog::check(const CollectiveRequest& first, std::vector<int> gone,
                                    TimePoint now) {
  const char* name = first.validated.call.traits().name;
  if (gone = still_needed(std::move(gone)); !gone.empty()) {
    error_state_.report_gone(gone, name);
    return kNever;
  }
  if (error_state_.out_of_descriptors()) error_state_.report_unlinked(net_.awaited(), name);
  const TimePoint due = check_deadlines(first, now);
  return due != kNever && net_.must_be_polled() ? std::min(due, now + kPollInterval) : due;
}

TimePoint CollectiveWatchdog::decision_deadline(const CollectiveRequest& first, TimePoint now) {
  note_stall(now);
  return std::min(first.deadline, stall_deadline_).when();
}

// A neighbour that has gone had not finished the call, if this rank is still waiting. A remote
// rank may have, so it counts only if something is still needed from it.
std::vector<int> CollectiveWatchdog::still_needed(std::vector<int> gone) {
  if (gone.empty()) return gone;
  const std::vector<int> awaited = net_.awaited();
  std::erase_if(gone, [&](int rank) {
    return !context_.topology().is_local(rank) && std::ranges::find(awaited, rank) == awaited.end();
  });
  return gone;
}

void CollectiveWatchdog::note_stall(TimePoint now) {
  if (stalled_since_ != kNever) return;
  stalled_since_ = now;
  stall_deadline_ = Deadline(error_state_.timeout());
}

/// Returns the next deadline, or kNever after reporting a timeout.
TimePoint CollectiveWatchdog::check_deadlines(const CollectiveRequest& first, TimePoint now) {
  // This rank may be waiting for a neighbour whose transfer is long but moving.
  const std::uint64_t traffic = control_block_.traffic();
  if (std::exchange(traffic_seen_, traffic) != traffic) stalled_since_ = kNever;
  note_stall(now);
  const CollectiveRequest* earliest = &first;
  Deadline deadline = first.deadline ? first.deadline : stall_deadline_;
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
std::vector<int> CollectiveWatchdog::find_culprits(const std::vector<int>& awaited, TimePoint now) {
  if (pinged_at_ == kNever || pinged_at_ < stalled_since_) {
    pinged_at_ = now;
    error_state_.ping(awaited);
  }
  const auto absent = error_state_.propagator()->find_absent(context_.call_number(), now);
  if (!absent || !absent->empty()) return absent.value_or(std::vector<int>());
  // All ranks are in the call, so one has frozen. A rank that waits for the frozen one will name
  // it.
  if (now < pinged_at_ + kTimeToAnswerPing) return {};
  const std::vector<int> quiet = error_state_.quiet_since(pinged_at_, awaited);
  return quiet.empty() && now > pinged_at_ + 4 * kTimeToAnswerPing ? awaited : quiet;
}

}  // namespace closeranks::internal
