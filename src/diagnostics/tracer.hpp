#pragma once

#include <cstdint>
#include <list>
#include <string>

#include "base/handles.hpp"
#include "diagnostics/timeline.hpp"

namespace closeranks::internal {

/// Takes the events of every process that has name() in kTracerVariable.
class Tracer {
 public:
  /// As Timeline's.
  Tracer(std::string path, std::uint64_t most_spans);

  const std::string& name() const { return name_; }
  /// Until the descriptor `stop` is readable. Returns what Timeline::finish() does.
  std::string run(int stop);

 private:
  struct Source {
    Fd socket;
    Mapping memory;
    TraceRing* ring = nullptr;  ///< Null until the process has sent it.
    int process = -1;
    bool hung_up = false;
  };

  /// True if it is to stop.
  bool await_news(int stop, bool hurry);
  void greet(Source& source);
  /// True if there were any.
  bool read_events(TimePoint until);
  void end_sources(TimePoint now, bool all);

  std::string name_;
  Fd listener_;
  std::list<Source> sources_;
  Timeline timeline_;
  std::string warnings_;
};

}  // namespace closeranks::internal
