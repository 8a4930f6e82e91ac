#pragma once

#include <fstream>
#include <string>
#include <string_view>

#include "base/time.hpp"

namespace closeranks::internal {

/// Streams events to a file in Chrome's trace format. The first event creates the file. A `track`
/// is a process there, and a `lane` one of its threads.
class TimelineFile {
 public:
  /// What a viewer shows when the event is selected.
  class Details {
   public:
    Details& add(const char* name, std::string_view text);
    Details& add(const char* name, std::int64_t number);

   private:
    friend class TimelineFile;
    std::string json_;
  };

  explicit TimelineFile(std::string path) : path_(std::move(path)) {}

  void add_span(int track, int lane, const char* category, std::string_view name, TimePoint start,
                TimePoint end, const Details& details);
  /// It marks the whole track.
  void add_moment(int track, const char* category, std::string_view name, TimePoint time,
                  const Details& details);
  void name_track(int track, std::string_view name, int order);
  void name_lane(int track, int lane, std::string_view name);
  /// Throws closeranks::Error if any of it could not be written.
  void close();

 private:
  void add(char phase, int track, int lane, std::string_view name, const std::string& fields,
           const Details& details);
  void note_failure();

  const std::string path_;
  const TimePoint origin_ = Clock::now();
  std::ofstream out_;
  bool begun_ = false;
  int failure_ = 0;  ///< An errno.
};

}  // namespace closeranks::internal
