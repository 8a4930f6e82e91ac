#pragma once

#include "closeranks/closeranks.h"

namespace closeranks::internal {

/// Keeps the exception that is being handled as this thread's last error, and returns its code.
closeranks_status record_current_error() noexcept;

template <class Body>
closeranks_status status_of(Body&& body) noexcept {
  try {
    body();
    return CLOSERANKS_OK;
  } catch (...) {
    return record_current_error();
  }
}

}  // namespace closeranks::internal
