#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {

/// The store of this process's previous init. Rank 0 may be slow to close that store, and a retry
/// would find the entries of the failed attempt there.
struct UsedStore {
  /// For a retry that has found no other store.
  [[noreturn]] static void throw_not_replaced(std::chrono::duration<double> waited) {
    throw Timeout(concat("init timed out after ", waited.count(),
                         " s waiting for rank 0 to call init again; rank 0 was still in the "
                         "attempt that this rank has left"),
                  {0});
  }

  std::atomic<std::uint64_t> id{0};
};

}  // namespace closeranks::internal
