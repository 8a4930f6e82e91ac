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
bool sleep_until(const Patience& patience, Ready&& ready) {
  Doorbell& doorbell = Endpoint::get().doorbell();
  while (true) {
    const std::uint32_t ticket = doorbell.ticket();
    if (ready()) return true;
    if (patience.deadline().passed()) return false;
    doorbell.sleep(ticket, kCallers,
                   std::min(patience.deadline().when(), Clock::now() + kInterruptInterval));
    patience.check();
  }
}

/// Collects the parcels of a topic for a caller who waits for them.
class Inbox final : public Envoy::Addressee {
 public:
  using Parcels = std::vector<std::pair<ProcessId, Bytes>>;

  static std::shared_ptr<Inbox> open(GroupId topic) {
    auto inbox = std::make_shared<Inbox>();
    Envoy::get().subscribe(topic, inbox);
    return inbox;
  }

  void take_parcel(ProcessId sender, ByteSpan parcel) override {
    const std::lock_guard lock(mutex_);
    append(parcels_.emplace_back(sender, Bytes()).second, parcel);
    Endpoint::get().doorbell().ring(kCallers);
  }

  Parcels take_all() {
    const std::lock_guard lock(mutex_);
    return std::exchange(parcels_, {});
  }

 private:
  std::mutex mutex_;
  Parcels parcels_;
};

}  // namespace closeranks::internal
