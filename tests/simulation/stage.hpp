#pragma once

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <vector>

#include "random.hpp"
#include "scenario.hpp"
#include "tally.hpp"

namespace closeranks::internal::simulation {

/// A guarantee did not hold.
class Violation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void demand(bool condition, const char* otherwise) {
  if (!condition) throw Violation(otherwise);
}

inline std::ostream& operator<<(std::ostream& out, const std::vector<int>& numbers) {
  out << '[';
  for (std::size_t i = 0; i < numbers.size(); ++i) out << (i == 0 ? "" : " ") << numbers[i];
  return out << ']';
}

/// What all parts of one run share.
struct Stage {
  Stage(std::uint64_t seed, int size, Tally& counts, bool trace)
      : random(seed),
        scenario(draw_scenario(random, size)),
        tally(counts),
        tracing(trace),
        alarms(scenario.size()),
        late_until(scenario.size()) {}

  /// The process takes a step soon after `time`, or sooner.
  void wake(int process, Time time) {
    alarms[process] = std::min(alarms[process], std::max(time, now) + scenario.reaction);
  }

  template <class... Parts>
  void trace(const Parts&... parts) const {
    if (tracing) ((std::cout << now / 1000 << " us: ") << ... << parts) << '\n';
  }

  Random random;
  Scenario scenario;
  Tally& tally;
  bool tracing;
  Time now = 0;
  std::vector<Time> alarms;  ///< These two are by process.
  std::vector<Time> late_until;
};

}  // namespace closeranks::internal::simulation
