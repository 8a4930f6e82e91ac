#pragma once

#include <chrono>

#include "base/deadline.hpp"

namespace closeranks::internal {

/// No wait sleeps for longer than this without calling check_interrupt().
inline constexpr std::chrono::milliseconds kInterruptInterval{50};

/// For a runtime that defers signals, as Python does. `check` ends the wait by throwing.
void set_interrupt_check(void (*check)());
void check_interrupt();

/// For a service thread, which has nobody to throw to. Any Patience that is waiting throws instead.
void report_descriptor_shortage();

/// Paces the retries of a slow step, such as joining, up to a deadline.
class Patience {
 public:
  explicit Patience(std::chrono::duration<double> timeout);

  /// Sleeps a little, and longer as time passes. False once the deadline has passed.
  bool pause() const;
  /// Sleeps until `fd` has any of the poll `events`. False if the deadline comes first.
  bool await(int fd, short events) const;

  /// Throws for an interrupt or a shortage of descriptors, as the two above do.
  void check() const;

  std::chrono::duration<double> timeout() const { return timeout_; }
  const Deadline& deadline() const { return deadline_; }

 private:
  unsigned shortages_before_;
  TimePoint started_ = Clock::now();
  std::chrono::duration<double> timeout_;
  Deadline deadline_;
};

}  // namespace closeranks::internal
