#pragma once

#include <sys/eventfd.h>

#include "base/handles.hpp"

namespace closeranks::internal::ucx {

/// A descriptor that is readable from raise() to clear(). Repeating either makes no system call.
/// Its owner's lock guards it.
class Event {
 public:
  int descriptor() const { return counter_.get(); }

  void raise() {
    if (!std::exchange(raised_, true)) eventfd_write(counter_.get(), 1);
  }

  void clear() {
    eventfd_t count = 0;
    if (std::exchange(raised_, false)) eventfd_read(counter_.get(), &count);
  }

 private:
  Fd counter_{eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "create an event descriptor"};
  bool raised_ = false;
};

}  // namespace closeranks::internal::ucx
