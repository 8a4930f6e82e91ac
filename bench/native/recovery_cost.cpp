// What elastic=True costs an all-reduce. Start it with `closeranks run -n N`. The two kinds of
// communicator take turns in the same processes, since the machine's speed drifts between runs.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <vector>

#include "closeranks/closeranks.hpp"
#include "options.hpp"
#include "trial.hpp"

namespace bench {
namespace {

using closeranks::Communicator;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kBytesPerBatch = 8 << 20;
constexpr std::size_t kMinBatches = 5;

double largest(Communicator& comm, double value) {
  comm.all_reduce({&value, 1}, {&value, 1}, closeranks::Op::max);
  return value;
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class Comparison {
 public:
  Comparison(const Communicator& comm, std::size_t bytes, bool in_place)
      : source_(Collective::all_reduce, bytes, comm.rank(), comm.size()),
        target_(Collective::all_reduce, bytes, comm.rank(), comm.size()),
        input_((in_place ? target_ : source_).call(0).input),
        calls_(static_cast<int>(
            std::clamp<std::size_t>(kBytesPerBatch / bytes, 2, target_.calls_per_fill() - 1))) {}

  /// Seconds per call on the slowest rank, after one call whose result is checked.
  double time_batch(Communicator& comm) {
    source_.fill(++seed_);
    target_.fill(seed_);
    const std::span<float> output = target_.call(0).output;
    comm.all_reduce(input_, output);
    if (largest(comm, target_.correct(0) ? 0 : 1) != 0) throw std::runtime_error("wrong result");
    // A rank may sleep through the first barrier; all leave the second together.
    comm.barrier();
    const auto start = Clock::now();
    for (int i = 0; i < calls_; ++i) comm.all_reduce(input_, output);
    return largest(comm, seconds_since(start)) / calls_;
  }

 private:
  Trial source_;
  Trial target_;
  std::span<const float> input_;
  int calls_;
  std::uint32_t seed_ = 0;
};

void compare(std::array<Communicator, 2>& comms, std::size_t bytes, bool in_place, double seconds) {
  Comparison comparison(comms[0], bytes, in_place);
  std::array<std::vector<double>, 2> samples;
  const auto start = Clock::now();
  while (samples[0].size() < kMinBatches || largest(comms[0], seconds_since(start)) < seconds) {
    for (const int side : {0, 1}) samples[side].push_back(comparison.time_batch(comms[side]));
  }
  if (comms[0].rank() != 0) return;
  std::printf("%s,%zu", in_place ? "in place" : "out of place", bytes);
  for (std::vector<double>& times : samples) {
    std::ranges::sort(times);
    std::printf(",%.4f", times[times.size() / 2] * 1e6);
  }
  std::printf("\n");
  std::fflush(stdout);
}

}  // namespace
}  // namespace bench

/// Rank 0 prints "placement,bytes,microseconds,microseconds if elastic" twice for each size.
int main(int argc, char** argv) try {
  const bench::Options options = bench::parse_options(argc, argv);
  std::array comms{closeranks::init({.elastic = false}), closeranks::init({.elastic = true})};
  for (const std::size_t bytes : options.sizes) {
    for (const bool in_place : {false, true}) {
      bench::compare(comms, bytes, in_place, options.seconds);
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
