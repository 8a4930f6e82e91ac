#include "platform/ancestry.hpp"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/text.hpp"

namespace closeranks::internal {

std::optional<Ancestor> Ancestor::of(pid_t pid) {
  std::string status;
  std::getline(std::ifstream(concat("/proc/", pid, "/stat")), status);
  const auto open = status.find('(');
  const auto close = status.rfind(')');
  if (open == std::string::npos || close == std::string::npos) return std::nullopt;
  Ancestor process{.pid = pid, .name = status.substr(open + 1, close - open - 1)};
  char state = 0;
  std::istringstream(status.substr(close + 1)) >> state >> process.parent;
  return process;
}

bool Ancestor::began_with(const char* variable) const {
  const char* value = std::getenv(variable);
  if (value == nullptr) return false;
  const std::string wanted = concat(variable, "=", value);
  std::ifstream entries(concat("/proc/", pid, "/environ"));
  for (std::string entry; std::getline(entries, entry, '\0');) {
    if (entry == wanted) return true;
  }
  return false;
}

std::vector<std::string> Ancestor::arguments() const {
  std::vector<std::string> words;
  std::ifstream file(concat("/proc/", pid, "/cmdline"));
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

}  // namespace closeranks::internal
