#pragma once

#include <mutex>
#include <string_view>

#include "base/handles.hpp"
#include "base/serialize.hpp"
#include "runtime/recording/trace_ring.hpp"

namespace closeranks::internal {

/// This process's connection to `closeranks trace`.
class TraceFeed {
 public:
  /// Null unless the job is traced.
  static TraceFeed* get();

  /// Stamps the event with the time. If the ring is full, it waits for as long as the tracer reads.
  void write(TraceEvent event, ByteSpan body = {});

 private:
  void connect();
  bool await_room(std::size_t bytes);

  std::once_flag connected_;
  Fd socket_;  ///< Its hang-up tells either side of the other's end.
  Mapping memory_;
  TraceRing* ring_ = nullptr;
  std::mutex mutex_;
};

/// A span of the timeline that lasts as long as this object.
class TraceSpan {
 public:
  TraceSpan() = default;
  /// A wait for a background call.
  TraceSpan(TraceFeed& feed, GroupId group, const CallRecord& record);
  /// A phase. It does nothing unless the job is traced.
  explicit TraceSpan(std::string_view name);
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;
  ~TraceSpan() {
    if (feed_ != nullptr) end();
  }

 private:
  void end();

  TraceFeed* feed_ = nullptr;
  int exceptions_before_ = 0;
};

}  // namespace closeranks::internal
