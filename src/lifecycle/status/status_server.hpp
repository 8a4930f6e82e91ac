#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <vector>

#include "base/handles.hpp"
#include "base/service_thread.hpp"
#include "lifecycle/status/rank_report.hpp"
#include "runtime/recording/trace_feed.hpp"

namespace closeranks::internal {

/// Shows in `status` and `trace`, for as long as it lives, a step that is more than one call.
class Phase {
 public:
  /// Returns ids. Another thread calls it.
  using Awaited = std::function<std::vector<int>()>;

  explicit Phase(const char* name, Awaited awaited = {}) : Phase(name, std::move(awaited), 0, -1) {}
  /// The rendezvous of `members` in init().
  static Phase of_init(int rank, const std::vector<int>& members);
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  ~Phase();

 private:
  friend class StatusServer;

  Phase(const char* name, Awaited awaited, std::uint64_t meeting, int id);

  const char* name_;
  Awaited awaited_;
  std::uint64_t meeting_;
  TimePoint since_ = Clock::now();
  ForkGuard fork_guard_;
  TraceSpan span_;
};

/// The thread that answers `closeranks status`. A caller is sent a report and is never read from,
/// and no other thread waits for this one while it sends.
class StatusServer {
 public:
  static StatusServer& get() { return per_process<StatusServer>(); }

  void start();
  void stop();

 private:
  friend class Phase;

  void serve();
  void look_for_changes();
  RankReport report();

  ServiceThread thread_;
  Fd listener_;

  std::mutex mutex_;
  std::list<const Phase*> phases_;
  std::uint64_t phases_ended_ = 0;
  int id_ = -1;

  // Only the thread uses these. Calls do not read the clock, so it notes when they move.
  std::uint64_t changes_ = 0;
  TimePoint changed_at_;
};

}  // namespace closeranks::internal
