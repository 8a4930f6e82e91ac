#pragma once

#include <chrono>
#include <iomanip>
#include <string>
#include <vector>

#include "base/text.hpp"

namespace closeranks::internal {

/// As name_ranks(), with runs shortened: "ranks 0-5, 7".
inline std::string spell_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> parts;
  for (std::size_t first = 0, end = 0; first < ranks.size(); first = end) {
    end = first + 1;
    while (end < ranks.size() && ranks[end] == ranks[end - 1] + 1) ++end;
    if (end - first < 3) end = first + 1;
    parts.push_back(end - first == 1 ? concat(ranks[first])
                                     : concat(ranks[first], "-", ranks[end - 1]));
  }
  return concat(ranks.size() == 1 ? "rank " : "ranks ", join(parts));
}

inline std::string spell_time(std::chrono::duration<double> time) {
  const double seconds = time.count();
  const bool brief = seconds < 1;
  return concat(std::fixed, std::setprecision(1), brief ? 1000 * seconds : seconds,
                brief ? " ms" : " s");
}

}  // namespace closeranks::internal
