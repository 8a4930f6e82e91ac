#include "options.hpp"

#include <getopt.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>
#include <string>
#include <string_view>

namespace bench {
namespace {

constexpr std::array kNames{"all_reduce", "all_gather", "reduce_scatter", "all_to_all",
                            "broadcast"};
constexpr const char* kUsage = "usage: [--collective NAME] [--seconds PER_SIZE] BYTES...";
// MPI counts elements in an int.
constexpr std::size_t kMaxBytes = std::size_t{4} << 30;
constexpr double kMaxSeconds = 3600;

Collective parse_collective(std::string_view text) {
  const auto found = std::find(kNames.begin(), kNames.end(), text);
  if (found == kNames.end()) {
    throw std::invalid_argument("there is no collective '" + std::string(text) + "'");
  }
  return static_cast<Collective>(found - kNames.begin());
}

template <class Number>
Number parse_positive(std::string_view text, Number limit) {
  Number number{};
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr == end && number > 0 && number <= limit) {
    return number;
  }
  throw std::invalid_argument("expected a number above 0 and up to " + std::to_string(limit) +
                              ", not '" + std::string(text) + "'");
}

}  // namespace

Options parse_options(int argc, char** argv) {
  const std::array<option, 3> flags{{{"collective", required_argument, nullptr, 'c'},
                                     {"seconds", required_argument, nullptr, 's'},
                                     {}}};
  Options options;
  for (int flag = 0; (flag = getopt_long(argc, argv, "", flags.data(), nullptr)) != -1;) {
    if (flag == 'c') {
      options.collective = parse_collective(optarg);
    } else if (flag == 's') {
      options.seconds = parse_positive(optarg, kMaxSeconds);
    } else {
      throw std::invalid_argument(kUsage);
    }
  }
  for (int i = optind; i < argc; ++i) options.sizes.push_back(parse_positive(argv[i], kMaxBytes));
  if (options.sizes.empty()) throw std::invalid_argument(kUsage);
  return options;
}

const char* name_of(Collective collective) {
  return kNames.at(static_cast<std::size_t>(collective));
}

}  // namespace bench
