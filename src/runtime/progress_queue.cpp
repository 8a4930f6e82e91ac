#include "runtime/progress_queue.hpp"

#include <algorithm>

#include "base/system.hpp"
#include "base/waiter.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {

bool ProgressQueue::advance_or_pause(SpinWait& spin) {
  bool advanced = advance();
  if (!advanced) {
    const Outlook next = outlook();
    const auto ready = [&] {
      if (next.flag == nullptr) return advanced = advance();
      return next.flag->load(std::memory_order_relaxed) >= next.value;
    };
    if (!spin.pause(next.peer_needs_cpu, ready)) return false;
  }
  if (advanced && !idle()) spin.restart();
  return true;
}

template <class Done>
bool ProgressQueue::drive(Done&& done, Request* awaited, Deadline give_up, bool timed) {
  const Counted driver(drivers_);
  disarm_progress_thread();
  SpinWait spin(SpinWait::Role::foreground);
  TimePoint interrupt_check_due = kNever;
  std::uint32_t ticket = doorbell_.ticket();
  // Other requests may keep the queue moving for ever, while the awaited one is overdue.
  constexpr unsigned kRoundsPerCheck = 64;
  unsigned rounds = 0;
  while (!done()) {
    const bool spinning = advance_or_pause(spin);
    if (timed) record_wait(spin);
    if (done() || give_up.passed()) break;
    // A ring may mean a fault.
    if (spinning && doorbell_.ticket() == ticket && ++rounds % kRoundsPerCheck != 0) continue;
    const TimePoint now = Clock::now();
    if (now >= interrupt_check_due) check_interrupt();
    if (now >= interrupt_check_due || interrupt_check_due == kNever) {
      interrupt_check_due = now + kInterruptInterval;
    }
    ticket = doorbell_.ticket();
    const TimePoint deadline = supervise(now, awaited);
    if (spinning || done()) continue;
    const Counted sleeper(sleeping_drivers_);
    arm(kCallers);
    if (advance()) {
      spin.restart();
    } else if (!done()) {
      doorbell_.sleep(ticket, kCallers, std::min({deadline, give_up.when(), interrupt_check_due}));
      spin.count_sleep();
    }
  }
  return done();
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
