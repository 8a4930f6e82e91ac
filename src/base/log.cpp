#include "base/log.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include <cstdio>

namespace closeranks::internal {

std::atomic<LogLevel> log_level{LogLevel::warning};

void write_log_line(LogLevel level, const std::string& text) {
  utsname host{};
  uname(&host);
  const std::string source =
      level == LogLevel::warning
          ? ""
          : concat(level == LogLevel::info ? " INFO " : " DEBUG ", host.nodename, ":", getpid());
  std::fputs(concat("closeranks", source, ": ", text, "\n").c_str(), stderr);
}

}  // namespace closeranks::internal
