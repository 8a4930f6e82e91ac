#include "communicator/progress_thread.hpp"

#include <algorithm>

#include "base/handles.hpp"
#include "base/patience.hpp"
#include "base/system.hpp"
#include "transport/endpoint.hpp"

namespace closeranks::internal {
namespace {

// The thread may share a core with the computation, so it spins only briefly. It never yields: the
// scheduler would let the computation run for a whole time slice, whereas a woken thread goes
// first.
constexpr std::chrono::microseconds kSpinFor{20};

bool advance_all(const std::vector<std::shared_ptr<Activity>>& activities) {
  bool advanced = false;
  for (const auto& activity : activities) advanced |= !activity->driven() && activity->advance();
  return advanced;
}

}  // namespace

void ProgressThread::adopt(std::shared_ptr<Activity> activity) {
  auto& self = per_process<ProgressThread>();
  Doorbell& doorbell = Endpoint::get().doorbell();
  {
    const std::lock_guard lock(self.mutex_);
    if (std::ranges::find(self.activities_, activity) == self.activities_.end()) {
      self.activities_.push_back(std::move(activity));
    }
    if (!self.started_) start_thread("cr-progress", [&] { self.run(doorbell); }).detach();
    self.started_ = true;
  }
  doorbell.ring(kProgressThread);
}

// A caller that stops driving has the activity adopted again if anything is left.
std::vector<std::shared_ptr<Activity>> ProgressThread::unattended() {
  const std::lock_guard lock(mutex_);
  std::erase_if(activities_, [](const auto& each) { return each->idle() || each->driven(); });
  return activities_;
}

void ProgressThread::run(Doorbell& doorbell) {
  TimePoint spin_until = Clock::now();
  while (true) {
    const std::uint32_t ticket = doorbell.ticket();
    const auto activities = unattended();
    if (activities.empty()) {
      doorbell.sleep(ticket, kProgressThread, kNever);
      continue;
    }
    const bool advanced = advance_all(activities);
    const TimePoint now = Clock::now();
    if (advanced) spin_until = now + kSpinFor;
    if (now < spin_until) continue;

    // The bound covers a peer that freezes between publishing and ringing.
    TimePoint wake_at = now + 2 * kInterruptInterval;
    for (const auto& activity : activities) {
      wake_at = std::min(wake_at, activity->supervise(now, nullptr));
      activity->arm(kProgressThread);
    }
    if (advance_all(activities)) {
      spin_until = now + kSpinFor;
    } else {
      doorbell.sleep(ticket, kProgressThread, wake_at);
    }
  }
}

}  // namespace closeranks::internal
