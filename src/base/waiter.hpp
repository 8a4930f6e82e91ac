#pragma once

#include <chrono>
#include <functional>

#include "base/deadline.hpp"

namespace closeranks::internal {

/// No wait sleeps for longer than this without calling check_interrupt().
inline constexpr std::chrono::milliseconds kInterruptInterval{50};

/// For a runtime that defers signals, as Python does. `check` ends the wait by throwing.
void set_interrupt_check(void (*check)());
void check_interrupt();

/// Paces the retries of a slow step, such as joining, up to a deadline.
class Waiter {
 public:
  /// check() also calls `watch`, which may end the wait by throwing.
  explicit Waiter(std::chrono::duration<double> timeout, std::function<void()> watch = {});

  /// Sleeps a little, and longer as time passes. False once the deadline has passed.
  bool pause() const;
  /// Sleeps until `fd` has any of the poll `events`. False if the deadline comes first.
  bool await(int fd, short events) const;

  /// Throws for an interrupt, or what the watch throws, as the two above do.
  void check() const;

  std::chrono::duration<double> timeout() const { return timeout_; }
  const Deadline& deadline() const { return deadline_; }

 private:
  std::function<void()> watch_;
  TimePoint started_ = Clock::now();
  std::chrono::duration<double> timeout_;
  Deadline deadline_;
};

}  // namespace closeranks::internal
