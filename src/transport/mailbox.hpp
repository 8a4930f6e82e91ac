#pragma once

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "base/handles.hpp"
#include "base/serialize.hpp"
#include "transport/doorbell.hpp"

namespace closeranks::internal {

/// The control thread's input from the transports: control messages, and news of other processes.
/// Any thread adds items.
class Mailbox {
 public:
  struct Item {
    enum class Kind {
      message,
      linked,      ///< Its link has come into use.
      undialled,   ///< Its link has never opened, and no dial gets through.
      died,        ///< The kernel of its host says so.
      drained,     ///< It has died on this host, and all that it ever meant to send has come.
      lost_touch,  ///< Its link has ended, but it may be alive.
    };

    Kind kind;
    std::uint64_t process;
    Bytes message;
  };

  static Mailbox& get() { return per_process<Mailbox>(); }

  void drop(Item item) {
    {
      const std::lock_guard lock(mutex_);
      items_.push_back(std::move(item));
    }
    doorbell_.ring(kCallers);
  }

  std::vector<Item> take_all() {
    const std::lock_guard lock(mutex_);
    return std::exchange(items_, {});
  }

  /// Rings for each item.
  Doorbell& doorbell() { return doorbell_; }

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
  Doorbell doorbell_;
};

}  // namespace closeranks::internal
