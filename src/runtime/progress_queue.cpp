#include "runtime/progress_queue.hpp"

#include <algorithm>

#include "base/spinning.hpp"
#include "base/system.hpp"
#include "base/waiter.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {

template <class Done>
bool ProgressQueue::drive(Done&& done, Request* awaited, Deadline give_up, bool timed) {
  const Counted driver(drivers_);
  int polls = 0;
  TimePoint sleep_from = kNever;
  TimePoint interrupt_check_due = kNever;
  while (!done()) {
    if (advance()) {
      polls = 0;
      sleep_from = kNever;
      if (give_up.passed()) return done();
      continue;
    }
    if (polls < tuning::kPollsBeforeYielding && Spinning::pays()) {
      ++polls;
      cpu_relax();
      continue;
    }
    const TimePoint now = Clock::now();
    if (now >= interrupt_check_due) check_interrupt();
    if (now >= interrupt_check_due || interrupt_check_due == kNever) {
      interrupt_check_due = now + kInterruptInterval;
    }
    sleep_from = std::min(sleep_from, now + tuning::kYieldFor);
    const std::uint32_t ticket = doorbell_.ticket();
    const TimePoint deadline = supervise(now, awaited);
    if (done()) break;
    if (give_up.passed()) return false;
    if (now < sleep_from) {
      Spinning::yield();
      if (timed) log_.add_wait(Clock::now() - now);
      continue;
    }
    const Counted sleeper(sleeping_drivers_);
    arm(kCallers);
    if (advance()) {
      sleep_from = kNever;
    } else if (!done()) {
      doorbell_.sleep(ticket, kCallers, std::min({deadline, give_up.when(), interrupt_check_due}));
      if (timed) log_.add_wait(Clock::now() - now);
    }
  }
  return true;
}

bool ProgressQueue::drive_until_done(Request& request, Deadline give_up) {
  const TraceSpan span = log_.trace_wait(request.entry);
  return drive([&] { return request.done.load(std::memory_order_acquire); },
               give_up ? nullptr : &request, give_up, !request.entry.record.internal());
}

bool ProgressQueue::drive_until_idle() {
  return drive([this] { return idle(); }, nullptr, {}, true);
}

void ProgressQueue::finish(Request& request, std::exception_ptr error) {
  const std::shared_ptr<Request> released = std::move(request.keep_alive);
  if (released && request.ended_or_heard.exchange(true)) request.listener->request_ended();
  log_.end(request.entry, request.source, error);
  request.error = std::move(error);
  pending_.store(pending_.load(std::memory_order_relaxed) - 1, std::memory_order_release);
  request.done.store(true, std::memory_order_release);
  // A sleeper counts itself before it takes the lock in advance(), so one of us sees the other.
  if (sleeping_drivers_.load(std::memory_order_relaxed) != 0) doorbell_.ring(kCallers);
}

std::exception_ptr ProgressQueue::closed_error() {
  return std::make_exception_ptr(Error("the communicator is closed"));
}

}  // namespace closeranks::internal
