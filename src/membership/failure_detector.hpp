#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <vector>

#include "base/time.hpp"

namespace closeranks::internal {

using ProcessId = std::uint64_t;

/// Tells which processes are dead or silent, from heartbeats: pings and their answers.
///
/// An answer is also a lease: a promise not to vote against the asker for the heartbeat limit. To
/// learn of a death while holding the dead process's lease is to *witness* it. The witness knows
/// that the process never voted against it.
class FailureDetector {
 public:
  explicit FailureDetector(Clock::duration limit) : limit_(limit) {}

  Clock::duration limit() const { return limit_; }

  /// Only a watched process is pinged, and can fall silent.
  void watch(ProcessId process, TimePoint now);
  void unwatch(ProcessId process);
  void ping_soon(ProcessId process) { records_[process].ping_due = {}; }
  void forget(ProcessId process) { records_.erase(process); }

  /// Any byte from the process is a sign of life, though only a pong is a lease.
  void hear(ProcessId process, TimePoint when);
  /// `now` must have been read after the event.
  void grant_lease(ProcessId process, TimePoint now);
  /// The answer to the ping that was sent at `asked`. `span` is the other process's limit.
  void take_lease(ProcessId process, TimePoint asked, Clock::duration span);
  void learn_of_death(ProcessId process, TimePoint now);
  /// The process is dead, and every message that it ever meant to send has been received.
  void learn_of_last_message(ProcessId process, TimePoint now);
  /// The process may be alive, but no message will get through again.
  void lose_touch(ProcessId process);

  struct Beat {
    std::vector<ProcessId> to_ping;
    std::vector<ProcessId> overdue;  ///< Late with an answer, but not yet silent.
    std::vector<ProcessId> changed;  ///< Those that fell silent, or spoke again.
    TimePoint next;
  };
  Beat advance(TimePoint now);

  bool dead(ProcessId process) const { return find(process).dead; }
  /// Whether no message from the process will ever come again.
  bool unreachable(ProcessId process) const { return dead(process) || find(process).out_of_touch; }
  bool witnessed(ProcessId process) const { return find(process).witnessed; }
  bool heard_to_the_end(ProcessId process) const { return find(process).heard_to_the_end; }
  bool holds_lease(ProcessId process, TimePoint now) const {
    return now < find(process).leased_until;
  }
  bool silent(ProcessId process) const { return find(process).silent; }
  bool has_answered(ProcessId process) const { return find(process).leased_until != TimePoint(); }
  /// When the last lease that this process gave runs out.
  TimePoint granted_until(ProcessId process) const { return find(process).granted_until; }

 private:
  struct Record {
    bool watched = false;
    bool dead = false;
    bool witnessed = false;
    bool heard_to_the_end = false;
    bool out_of_touch = false;
    bool silent = false;
    bool awaiting_answer = false;
    TimePoint quiet_since;  ///< The later of its last bytes and our unanswered ping.
    TimePoint ping_due;
    TimePoint leased_until;
    TimePoint granted_until;
  };

  const Record& find(ProcessId process) const;
  /// Whether a process is more than halfway to falling silent.
  bool any_fading(TimePoint now) const;
  void excuse_own_freeze(TimePoint now);

  Clock::duration limit_;
  TimePoint expected_by_ = kNever;
  std::map<ProcessId, Record> records_;
};

}  // namespace closeranks::internal
