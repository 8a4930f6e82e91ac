#pragma once

#include <sstream>
#include <string>
#include <vector>

namespace closeranks::internal {

// A stream would otherwise swallow std::bad_alloc, and cut the text short.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);
  (text << ... << parts);
  return text.str();
}

template <class Range>
std::string join(const Range& items, const char* separator = ", ") {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);
  const char* before = "";
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

/// "rank 1" or "ranks 1, 2".
inline std::string name_ranks(const std::vector<int>& ranks) {
  return concat(ranks.size() == 1 ? "rank " : "ranks ", join(ranks));
}

inline std::string trimmed(const std::string& text) {
  constexpr const char* kSpaces = " \t\r\n";
  const auto first = text.find_first_not_of(kSpaces);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

}  // namespace closeranks::internal
