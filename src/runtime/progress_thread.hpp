#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "base/service_thread.hpp"
#include "runtime/progress_queue.hpp"

namespace closeranks::internal {

/// Drives the requests that no caller is waiting for. There is one per process.
///
/// The thread polls only the queues that are moving. It parks the others until the doorbell
/// marks their bucket or their next deadline comes, so they cost the moving ones nothing.
class ProgressThread {
 public:
  static void start();
  /// All queues must be idle.
  static void stop();
  /// Keeps the queue alive and moving until it is idle.
  static void adopt(const std::shared_ptr<ProgressQueue>& queue);

 private:
  /// The doorbell's bucket, and the queue.
  using Key = std::pair<std::size_t, const ProgressQueue*>;

  struct Entry {
    std::shared_ptr<ProgressQueue> queue;
    SpinWait spin{SpinWait::Role::background};
    TimePoint parked_until = kNever;  ///< kNever while it is polled.
  };

  void run_once(Doorbell& doorbell);
  TimePoint take_adopted();
  void unpark(Entry& entry);
  bool poll(Entry& entry);
  static TimePoint drive(Entry& entry);

  ServiceThread thread_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<ProgressQueue>> adopted_;
  TimePoint sweep_at_ = kNever;  ///< By when the thread takes `adopted_` without being rung.

  // Only the thread uses the rest.
  std::map<Key, Entry> entries_;
  std::vector<Entry*> polled_;
  std::set<std::pair<TimePoint, Entry*>> parked_;
};

}  // namespace closeranks::internal
