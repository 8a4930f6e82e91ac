#include "base/deadline.hpp"

#include <mutex>

#include "base/handles.hpp"

namespace closeranks::internal {
namespace {

class StopDetector {
 public:
  struct Reading {
    TimePoint now;
    Clock::duration stopped;  ///< In all, so far.
  };

  Reading read() {
    constexpr std::chrono::milliseconds kLongestGap{400};
    const std::lock_guard lock(mutex_);
    const TimePoint now = Clock::now();
    if (now - last_.now > kLongestGap) last_.stopped += now - last_.now;
    last_.now = now;
    return last_;
  }

 private:
  std::mutex mutex_;
  Reading last_{Clock::now(), {}};
};

TimePoint running_time() {
  const auto [now, stopped] = per_process<StopDetector>().read();
  return now - stopped;
}

}  // namespace

Deadline::Deadline(std::chrono::duration<double> from_now)
    : running_time_(after(running_time(), from_now)) {}

bool Deadline::passed() const { return *this && running_time() >= running_time_; }

TimePoint Deadline::when() const {
  return *this ? running_time_ + per_process<StopDetector>().read().stopped : kNever;
}

void note_running() { running_time(); }

}  // namespace closeranks::internal
