#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace closeranks::internal {

/// This process or one above it, as /proc shows it.
struct Ancestor {
  /// Nothing above the first process, or if /proc hides it.
  static std::optional<Ancestor> of(pid_t pid);

  /// Whether it was started with the value that `variable` has here. False if that is hidden.
  bool began_with(const char* variable) const;
  /// Its command line. Empty if that is hidden.
  std::vector<std::string> arguments() const;

  pid_t pid = 0;
  pid_t parent = 0;
  std::string name;
};

}  // namespace closeranks::internal
