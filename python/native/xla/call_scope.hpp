#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "api/internal.hpp"

namespace closeranks::python {

/// Holds a communicator while XLA makes one call on it, so that Ctrl-C can break that call.
class XlaCallScope {
 public:
  /// A compiled program may outlive its communicator, and so names it by its serial number.
  explicit XlaCallScope(std::uint64_t number) : XlaCallScope(internal::CommHandle::find(number)) {}
  explicit XlaCallScope(internal::CommHandle comm) : comm_(std::move(comm)) {
    if (!comm_) {
      throw Error(
          "the communicator is closed or dropped. A jitted function keeps the one that it was "
          "traced with, so pass the communicator as an argument");
    }
    const std::lock_guard lock(active().mutex);
    active().comms.push_back(comm_);
  }
  XlaCallScope(const XlaCallScope&) = delete;
  XlaCallScope& operator=(const XlaCallScope&) = delete;
  ~XlaCallScope() {
    const std::lock_guard lock(active().mutex);
    active().comms.erase(std::ranges::find(active().comms, comm_));
  }

  const internal::CommHandle* operator->() const { return &comm_; }

  static void interrupt_all() {
    std::unique_lock lock(active().mutex);
    const std::vector<internal::CommHandle> comms = active().comms;
    lock.unlock();
    for (const internal::CommHandle& comm : comms) comm.abort("was interrupted");
  }

 private:
  struct Active {
    std::mutex mutex;
    std::vector<internal::CommHandle> comms;
  };

  // Never destroyed: XLA's threads may run until the process ends.
  static Active& active() {
    static auto& active = *new Active;
    return active;
  }

  internal::CommHandle comm_;
};

}  // namespace closeranks::python
