// Runs the production code of membership and links under simulated crashes, freezes, resets and
// partitions.

#include <getopt.h>

#include <array>
#include <charconv>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string_view>

#include "world.hpp"

namespace closeranks::internal::simulation {
namespace {

constexpr const char* kUsage = R"(usage: closeranks_simulation [options]
  --first SEED     the first seed (default 0)
  --seeds COUNT    how many to run (default 10000)
  --ranks COUNT    2 to 1024 processes (default: each seed picks 2 to 9)
  --trace SEED     run only this seed, and print what happens
  --reach-all      fail if the run leaves a count at zero
)";

struct Options {
  std::uint64_t first = 0;
  std::uint64_t seeds = 10'000;
  std::uint64_t ranks = 0;
  bool trace = false;
  bool reach_all = false;
};

bool parse_number(std::string_view text, std::uint64_t& number) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

std::optional<Options> parse_options(int argc, char** argv) {
  constexpr std::array<option, 6> kOptions = {{{"first", required_argument, nullptr, 'f'},
                                               {"seeds", required_argument, nullptr, 's'},
                                               {"ranks", required_argument, nullptr, 'r'},
                                               {"trace", required_argument, nullptr, 't'},
                                               {"reach-all", no_argument, nullptr, 'a'}}};
  Options options;
  for (int key = 0; (key = getopt_long(argc, argv, "", kOptions.data(), nullptr)) != -1;) {
    if (key == '?') return std::nullopt;
    options.trace |= key == 't';
    options.reach_all |= key == 'a';
    std::uint64_t& number = key == 's' ? options.seeds : key == 'r' ? options.ranks : options.first;
    if (key != 'a' && !parse_number(optarg, number)) return std::nullopt;
  }
  if (optind != argc || options.ranks == 1 || options.ranks > 1024) return std::nullopt;
  if (options.trace) options.seeds = 1;
  return options;
}

int simulate(const Options& options) {
  const auto start = std::chrono::steady_clock::now();
  Tally tally;
  for (std::uint64_t done = 0; done < options.seeds; ++done) {
    const std::uint64_t seed = options.first + done;
    try {
      World(seed, static_cast<int>(options.ranks), tally, options.trace).run();
    } catch (const std::exception& error) {
      std::cout << "VIOLATION: " << error.what() << "; replay with --trace " << seed;
      if (options.ranks != 0) std::cout << " --ranks " << options.ranks;
      std::cout << '\n';
      return 1;
    }
  }
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;

  bool reached_all = true;
  for (std::size_t path = 0; path < kPathNames.size(); ++path) {
    std::cout << std::setw(12) << tally.counts[path] << "  " << kPathNames[path] << '\n';
    reached_all &= tally.counts[path] != 0;
  }
  std::cout << std::fixed << std::setprecision(1) << options.seeds << " seeds from "
            << options.first << " passed in " << took.count() << " s; the slowest recovery took "
            << tally.slowest_recovery << " heartbeat limits\n";
  if (reached_all || !options.reach_all) return 0;
  std::cout << "FAILED: a path was never reached\n";
  return 1;
}

}  // namespace
}  // namespace closeranks::internal::simulation

int main(int argc, char** argv) {
  namespace simulation = closeranks::internal::simulation;
  const auto options = simulation::parse_options(argc, argv);
  if (options) return simulation::simulate(*options);
  std::cerr << simulation::kUsage;
  return 2;
}
