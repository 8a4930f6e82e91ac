#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include "base/time.hpp"
#include "closeranks/communicator.hpp"
#include "runtime/recording/call_record.hpp"
#include "runtime/recording/trace_feed.hpp"
#include "transport/group_id.hpp"

namespace closeranks::internal {

/// A queue's totals and its ring of last calls. It never reads the clock unless the job is
/// traced. Callers hold the queue's lock, except where it says otherwise.
class CallLog {
 public:
  /// A call that has begun, as its request keeps it.
  struct Entry {
    CallRecord record;
    std::uint64_t position = 0;  ///< Among all calls of the log.
    bool background = false;
  };

  explicit CallLog(GroupId group) : group_(group), feed_(TraceFeed::get()) {}

  /// All that a fast path has to do, for a collective that has succeeded and is not traced.
  const CallRecord& add_finished(CallRecord record) {
    record.number = ++turns_;
    return ring_[add(record) % kKept];
  }
  /// Numbers the call. A collective that continues a batch has no `turn` of its own.
  void begin(Entry& entry, bool turn) {
    if (entry.record.internal()) return;
    if (entry.record.kind == CallRecord::Kind::collective) {
      entry.record.number = turn ? ++turns_ : turns_;
    }
    entry.position = add(entry.record);
    if (feed_ != nullptr) trace_beginning(entry);
  }
  /// `source` is that of a recv. An `error` is replaced by one that quotes the calls before.
  void end(const Entry& entry, int source, std::exception_ptr& error) {
    bump(ends_, 1);
    if (error || feed_ != nullptr || source != any_source) end_in_full(entry, source, error);
  }
  /// Oldest first.
  std::vector<CallRecord> last_calls() const;

  // These need no lock.
  bool traced() const { return feed_ != nullptr; }
  /// Shows in a trace that the caller waits for a background call, as long as the result lives.
  TraceSpan trace_wait(const Entry& entry) const {
    const bool shown = feed_ != nullptr && entry.background && !entry.record.internal();
    return shown ? TraceSpan(*feed_, group_, entry.record) : TraceSpan();
  }
  void add_wait(Clock::duration wait) { waited_.fetch_add(wait.count(), kRelaxed); }
  void add_to(Stats& stats) const;
  /// Grows whenever a call begins or ends.
  std::uint64_t changes() const { return calls_.load(kRelaxed) + ends_.load(kRelaxed); }

 private:
  static constexpr std::size_t kKept = 16;
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  /// Returns the old value. The lock keeps other writers out, so plain moves do.
  static std::uint64_t bump(std::atomic<std::uint64_t>& counter, std::uint64_t more) {
    const std::uint64_t old = counter.load(kRelaxed);
    counter.store(old + more, kRelaxed);
    return old;
  }
  std::uint64_t add(const CallRecord& record) {
    const std::uint64_t position = bump(calls_, 1);
    bump(bytes_, record.bytes);
    ring_[position % kKept] = record;
    return position;
  }
  std::uint64_t oldest_kept() const;
  void trace_beginning(const Entry& entry);
  void end_in_full(const Entry& entry, int source, std::exception_ptr& error);
  std::string quote(const Entry& entry) const;

  const GroupId group_;
  TraceFeed* const feed_;
  std::uint64_t turns_ = 0;
  std::atomic<std::uint64_t> calls_{0};
  std::atomic<std::uint64_t> bytes_{0};
  std::atomic<std::uint64_t> ends_{0};
  std::atomic<Clock::rep> waited_{0};
  std::array<CallRecord, kKept> ring_;
};

}  // namespace closeranks::internal
