#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/waiter.hpp"
#include "control/control_thread.hpp"

namespace closeranks::internal {

/// Sleeps until ready(), which must change only with a ring of the doorbell. False if time runs
/// out.
template <class Ready>
bool sleep_until(const Waiter& waiter, Ready&& ready) {
  Doorbell& doorbell = Endpoint::get().doorbell();
  while (true) {
    const std::uint32_t ticket = doorbell.ticket();
    if (ready()) return true;
    if (waiter.deadline().passed()) return false;
    doorbell.sleep(ticket, kCallers,
                   std::min(waiter.deadline().when(), Clock::now() + kInterruptInterval));
    waiter.check();
  }
}

/// Collects the OOB messages of a topic for a caller who waits for them.
class OobQueue final : public ControlThread::OobHandler {
 public:
  using OobMessages = std::vector<std::pair<ProcessId, Bytes>>;

  static std::shared_ptr<OobQueue> open(GroupId topic) {
    auto inbox = std::make_shared<OobQueue>();
    ControlThread::get().subscribe(topic, inbox);
    return inbox;
  }

  void on_oob_message(ProcessId sender, ByteSpan payload) override {
    const std::lock_guard lock(mutex_);
    append(messages_.emplace_back(sender, Bytes()).second, payload);
    Endpoint::get().doorbell().ring(kCallers);
  }

  OobMessages take_all() {
    const std::lock_guard lock(mutex_);
    return std::exchange(messages_, {});
  }

 private:
  std::mutex mutex_;
  OobMessages messages_;
};

}  // namespace closeranks::internal
