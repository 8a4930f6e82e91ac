#pragma once

#include <atomic>
#include <string>

#include "base/text.hpp"

// What CLOSERANKS_LOG sends to stderr.
namespace closeranks::internal {

enum class LogLevel { warning, info, debug };

/// read_settings() sets the level.
extern std::atomic<LogLevel> log_level;

inline bool logging(LogLevel level) { return log_level.load(std::memory_order_relaxed) >= level; }

/// One write, so that the lines of several ranks do not run together.
void write_log_line(LogLevel level, const std::string& text);

template <class... Parts>
void log_line(LogLevel level, const Parts&... parts) {
  if (logging(level)) write_log_line(level, concat(parts...));
}

}  // namespace closeranks::internal
