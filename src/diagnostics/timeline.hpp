#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/serialize.hpp"
#include "diagnostics/blame.hpp"
#include "diagnostics/timeline_file.hpp"
#include "runtime/recording/trace_ring.hpp"

namespace closeranks::internal {

/// Turns the events of all processes, which come in the order of time, into a file and a summary.
/// It keeps only the spans that are open.
class Timeline {
 public:
  /// After `most_spans`, short spans are still counted but no longer written.
  Timeline(std::string path, std::uint64_t most_spans);

  /// Returns its number.
  int add_process(int pid);
  void take(int process, const TraceEvent& event, ByteSpan body);
  /// `how` completes "rank N ...".
  void end_process(int process, TimePoint time, const char* how);

  /// Closes the file and returns the summary, which is empty if there was no process.
  std::string finish();

 private:
  struct Span {
    TraceEvent start;
    std::string name;
    int lane;
    int peer;  ///< The process that it is blocked on, or -1.
  };

  struct Process {
    int pid;
    int id = -1;
    std::map<std::uint64_t, Span> open;
    std::vector<bool> lanes_in_use;
    std::set<GroupId> broken;  ///< Each is marked once.

    std::string name() const;
  };

  void join(int process, const TraceEvent& event, ByteSpan body);
  void open_span(int process, const TraceEvent& event, ByteSpan body);
  void close_span(int process, const TraceEvent& event, std::string_view error);
  void mark_failure(int process, const TraceEvent& event, std::string_view error);
  bool has_room_for(Clock::duration span);
  std::string summary();

  TimelineFile file_;
  Blame blame_;
  std::vector<Process> processes_;
  std::uint64_t room_;
  std::uint64_t left_out_ = 0;
};

}  // namespace closeranks::internal
