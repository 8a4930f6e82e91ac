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
constexpr std::array kBufferNames{"warm", "fresh"};
constexpr const char* kUsage =
    "usage: [--collective NAME]... [--buffers warm|fresh]... [--seconds PER_CASE]\n"
    "       [--out-of-place] [--round-trip MICROSECONDS [--patience SECONDS]] BYTES...";
// MPI counts elements in an int.
constexpr std::size_t kMaxBytes = std::size_t{4} << 30;
constexpr double kMaxSeconds = 3600;
constexpr double kMaxRoundTripMicroseconds = 1e6;

template <class Choice>
Choice parse_choice(std::string_view text, const auto& names) {
  const auto found = std::find(names.begin(), names.end(), text);
  if (found != names.end()) return static_cast<Choice>(found - names.begin());
  std::string message = std::string(text) + " is none of:";
  for (const char* name : names) message.append(" ").append(name);
  throw std::invalid_argument(message);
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
  const std::array<option, 7> flags{{{"out-of-place", no_argument, nullptr, 'o'},
                                     {"round-trip", required_argument, nullptr, 'r'},
                                     {"patience", required_argument, nullptr, 'p'},
                                     {"buffers", required_argument, nullptr, 'b'},
                                     {"collective", required_argument, nullptr, 'c'},
                                     {"seconds", required_argument, nullptr, 's'},
                                     {}}};
  Options options;
  for (int flag = 0; (flag = getopt_long(argc, argv, "", flags.data(), nullptr)) != -1;) {
    if (flag == 'c') {
      options.collectives.push_back(parse_choice<Collective>(optarg, kNames));
    } else if (flag == 'b') {
      options.buffers.push_back(parse_choice<Buffers>(optarg, kBufferNames));
    } else if (flag == 'o') {
      options.out_of_place = true;
    } else if (flag == 's') {
      options.seconds = parse_positive(optarg, kMaxSeconds);
    } else if (flag == 'r') {
      options.round_trip = parse_positive(optarg, kMaxRoundTripMicroseconds) * 1e-6;
    } else if (flag == 'p') {
      options.patience = parse_positive(optarg, kMaxSeconds);
    } else {
      throw std::invalid_argument(kUsage);
    }
  }
  for (int i = optind; i < argc; ++i) options.sizes.push_back(parse_positive(argv[i], kMaxBytes));
  if (options.sizes.empty()) throw std::invalid_argument(kUsage);
  if (options.collectives.empty()) options.collectives = {Collective::all_reduce};
  if (options.buffers.empty()) options.buffers = {Buffers::warm};
  return options;
}

const char* name_of(Collective collective) {
  return kNames.at(static_cast<std::size_t>(collective));
}

const char* name_of(Buffers buffers) { return kBufferNames.at(static_cast<std::size_t>(buffers)); }

}  // namespace bench
