#include "base/parse_seconds.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <string>

#include "base/text.hpp"

namespace closeranks::internal {

std::optional<double> parse_seconds(std::string_view text) {
  struct Unit {
    std::array<std::string_view, 4> names;
    double seconds;
  };
  constexpr Unit kUnits[] = {{{"s", "sec", "second", "seconds"}, 1},
                             {{"ms", "msec", "millisecond", "milliseconds"}, 1e-3},
                             {{"m", "min", "minute", "minutes"}, 60},
                             {{"h", "hr", "hour", "hours"}, 3600}};
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc()) return std::nullopt;
  std::string name = rest == end ? "s" : trimmed({rest, end});
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter & 0xff));
  for (const Unit& unit : kUnits) {
    if (std::ranges::count(unit.names, name) != 0) return number * unit.seconds;
  }
  return std::nullopt;
}

}  // namespace closeranks::internal
