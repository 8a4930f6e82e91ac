#include "diagnostics/timeline_file.hpp"

#include <cerrno>

#include "base/system.hpp"

namespace closeranks::internal {
namespace {

// A message may have been cut inside a character, so only ASCII is kept.
std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '"' || letter == '\\') json += '\\';
    json += code < ' ' ? ' ' : code > '~' ? '?' : letter;
  }
  return json + '"';
}

std::string json_microseconds(Clock::duration time) {
  const auto nanoseconds = std::max<std::int64_t>(std::chrono::nanoseconds(time).count(), 0);
  return std::to_string(nanoseconds / 1000) + '.' +
         std::to_string(1000 + nanoseconds % 1000).substr(1);
}

std::string json_field(const char* name, const std::string& value) {
  return std::string(",\"") + name + "\":" + value;
}

}  // namespace

TimelineFile::Details& TimelineFile::Details::add(const char* name, std::string_view text) {
  json_ += json_field(name, json_string(text));
  return *this;
}

TimelineFile::Details& TimelineFile::Details::add(const char* name, std::int64_t number) {
  json_ += json_field(name, std::to_string(number));
  return *this;
}

void TimelineFile::add_span(int track, int lane, const char* category, std::string_view name,
                            TimePoint start, TimePoint end, const Details& details) {
  add('X', track, lane, name,
      json_field("cat", json_string(category)) +
          json_field("ts", json_microseconds(start - origin_)) +
          json_field("dur", json_microseconds(end - start)),
      details);
}

void TimelineFile::add_moment(int track, const char* category, std::string_view name,
                              TimePoint time, const Details& details) {
  add('i', track, 0, name,
      json_field("cat", json_string(category)) +
          json_field("ts", json_microseconds(time - origin_)) + json_field("s", "\"p\""),
      details);
}

void TimelineFile::name_track(int track, std::string_view name, int order) {
  add('M', track, 0, "process_name", "", Details().add("name", name));
  add('M', track, 0, "process_sort_index", "", Details().add("sort_index", order));
}

void TimelineFile::name_lane(int track, int lane, std::string_view name) {
  add('M', track, lane, "thread_name", "", Details().add("name", name));
  add('M', track, lane, "thread_sort_index", "", Details().add("sort_index", lane));
}

void TimelineFile::add(char phase, int track, int lane, std::string_view name,
                       const std::string& fields, const Details& details) {
  if (!begun_) out_.open(path_);
  out_ << (std::exchange(begun_, true) ? ",\n" : "{\"traceEvents\":[\n") << R"({"ph":")" << phase
       << R"(","pid":)" << track << ",\"tid\":" << lane << ",\"name\":" << json_string(name)
       << fields << ",\"args\":{" << (details.json_.empty() ? "" : details.json_.c_str() + 1)
       << "}}";
  note_failure();
}

void TimelineFile::note_failure() {
  if (!out_ && failure_ == 0) failure_ = errno != 0 ? errno : EIO;
}

void TimelineFile::close() {
  if (!begun_) return;
  out_ << "\n],"
       << R"("otherData":{"version":"closeranks )" << CLOSERANKS_VERSION << "\"}}\n";
  out_.close();
  note_failure();
  if (failure_ == 0) return;
  const std::string action = "write " + path_;
  errno = failure_;
  throw_system_error(action.c_str());
}

}  // namespace closeranks::internal
