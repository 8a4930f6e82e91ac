#include "membership/failure_detector.hpp"

#include <algorithm>
#include <utility>

namespace closeranks::internal {
namespace {

Clock::duration beat_for(Clock::duration limit) {
  return std::min<Clock::duration>(limit / 5, std::chrono::seconds(2));
}

}  // namespace

const FailureDetector::Record& FailureDetector::find(ProcessId process) const {
  static const Record unknown;
  const auto found = records_.find(process);
  return found == records_.end() ? unknown : found->second;
}

void FailureDetector::watch(ProcessId process, TimePoint now) {
  Record& record = records_[process];
  if (!std::exchange(record.watched, true)) record.quiet_since = now;
}

void FailureDetector::unwatch(ProcessId process) {
  Record& record = records_[process];
  record.watched = false;
  record.leased_until = record.ping_due = {};
}

void FailureDetector::hear(ProcessId process, TimePoint when) {
  const auto found = records_.find(process);
  if (found != records_.end())
    found->second.quiet_since = std::max(found->second.quiet_since, when);
}

void FailureDetector::grant_lease(ProcessId process, TimePoint now) {
  records_[process].granted_until = now + limit_;
}

void FailureDetector::take_lease(ProcessId process, TimePoint asked, Clock::duration span) {
  Record& record = records_[process];
  record.awaiting_answer = false;
  // The tenth that is held back covers clocks that run at different rates.
  record.leased_until = asked + (span - span / 10);
  record.ping_due = asked + beat_for(std::min(span, limit_));
}

void FailureDetector::learn_of_death(ProcessId process, TimePoint now) {
  Record& record = records_[process];
  if (!std::exchange(record.dead, true)) record.witnessed = now < record.leased_until;
}

void FailureDetector::learn_of_last_message(ProcessId process, TimePoint now) {
  learn_of_death(process, now);
  records_[process].heard_to_the_end = true;
}

void FailureDetector::lose_touch(ProcessId process) { records_[process].out_of_touch = true; }

// A process that could not listen has no grounds to call the others silent.
void FailureDetector::excuse_own_freeze(TimePoint now) {
  if (now <= expected_by_ || now - expected_by_ < beat_for(limit_)) return;
  for (auto& [process, record] : records_) record.quiet_since = now;
}

bool FailureDetector::any_fading(TimePoint now) const {
  return std::ranges::any_of(records_, [&](const auto& entry) {
    const Record& record = entry.second;
    return record.watched && record.awaiting_answer && !record.dead && !record.out_of_touch &&
           now >= record.quiet_since + limit_ / 2 && now < record.quiet_since + limit_;
  });
}

FailureDetector::Beat FailureDetector::advance(TimePoint now) {
  excuse_own_freeze(now);
  Beat beat{.next = kNever};
  // Peers that went quiet together are reported together. A process that cannot receive would
  // otherwise report each peer as failed in turn, and so use up the others' quorum.
  const Clock::duration grace = any_fading(now) ? limit_ / 2 : Clock::duration();
  for (auto& [process, record] : records_) {
    if (record.dead) continue;
    bool silent = record.out_of_touch;
    if (record.watched && !silent) {
      // One ping at a time, so that messages to a frozen process do not pile up.
      if (!record.awaiting_answer && now >= record.ping_due) {
        beat.to_ping.push_back(process);
        record.awaiting_answer = true;
        record.quiet_since = now;
      }
      TimePoint due = record.awaiting_answer ? record.quiet_since + limit_ : record.ping_due;
      if (now >= due && !record.silent) due += grace;
      silent = now >= due;
      if (!silent) beat.next = std::min({beat.next, due, now + beat_for(limit_)});
      if (!silent && record.awaiting_answer && now >= record.quiet_since + beat_for(limit_)) {
        beat.overdue.push_back(process);
      }
    }
    if (std::exchange(record.silent, silent) != silent) beat.changed.push_back(process);
  }
  expected_by_ = beat.next;
  return beat;
}

}  // namespace closeranks::internal
