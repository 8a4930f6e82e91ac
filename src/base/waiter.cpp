#include "base/waiter.hpp"

#include <poll.h>

#include <atomic>
#include <thread>

namespace closeranks::internal {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  if (const auto check = interrupt_check.load()) check();
}

Waiter::Waiter(std::chrono::duration<double> timeout, std::function<void()> watch)
    : watch_(std::move(watch)), timeout_(timeout), deadline_(timeout) {}

void Waiter::check() const {
  check_interrupt();
  if (watch_) watch_();
}

bool Waiter::pause() const {
  const TimePoint now = Clock::now();
  const Clock::duration left = deadline_.when() - now;
  if (left <= Clock::duration::zero()) return false;
  const auto nap = std::clamp<Clock::duration>((now - started_) / 8, std::chrono::microseconds(50),
                                               kInterruptInterval);
  std::this_thread::sleep_for(std::min(nap, left));
  check();
  return true;
}

bool Waiter::await(int fd, short events) const {
  while (true) {
    const TimePoint now = Clock::now();
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_.when() - now);
    const auto nap = std::clamp(left, std::chrono::milliseconds(0), kInterruptInterval);
    pollfd watched{fd, events, 0};
    if (poll(&watched, 1, static_cast<int>(nap.count())) > 0) return true;
    if (nap.count() == 0) return false;
    check();
  }
}

}  // namespace closeranks::internal
