#pragma once

#include <chrono>

#include "base/time.hpp"

namespace closeranks::internal {

/// The end of a timeout. Time in which this process is stopped, by a signal, a debugger or a
/// scheduler, does not count: the peers were most likely stopped too.
///
/// A stop shows as a gap of more than 400 ms in which no thread has looked at a deadline or called
/// note_running().
class Deadline {
 public:
  /// One that never passes.
  Deadline() = default;
  explicit Deadline(std::chrono::duration<double> from_now);

  explicit operator bool() const { return running_time_ != kNever; }
  bool passed() const;
  /// When the deadline passes by Clock, unless the process is stopped first.
  TimePoint when() const;

  bool operator<(const Deadline& other) const { return running_time_ < other.running_time_; }

 private:
  TimePoint running_time_ = kNever;  ///< By Clock, less all stops.
};

void note_running();

}  // namespace closeranks::internal
