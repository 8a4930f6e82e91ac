#pragma once

#include "base/handles.hpp"
#include "base/memory_reserve.hpp"

namespace closeranks::internal {

/// A share in what all communicators of a process use: its threads, listeners, connections and
/// pools. The first share starts them. After the last they stop, as soon as any agreement that this
/// process has begun is over; to its peers that is the same as its exit.
class Services {
 public:
  /// Throws if the process is short of memory, threads or descriptors, and then holds nothing.
  Services();
  Services(const Services&) = delete;
  Services& operator=(const Services&) = delete;
  /// Does not wait.
  ~Services();

  /// Waits for a stop that is due and need not wait for other ranks. Not for a service's thread.
  /// False if the services still run.
  static bool await_stop(bool broken);

 private:
  ForkGuard fork_guard_;
};

/// For a call that makes or replaces communicators. The services last until the call ends, even if
/// another thread closes the communicator meanwhile, and the call may draw on the memory reserve.
struct LifecycleScope {
  Services services;
  ReserveScope reserve;
};

}  // namespace closeranks::internal
