// The measuring loop, which is the same for every back end.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "backend.hpp"
#include "options.hpp"
#include "trial.hpp"

namespace bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kBatchSeconds = 2e-3;
constexpr int kMaxBatchCalls = 1000;
constexpr std::size_t kMinBatches = 5;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class Measurement {
 public:
  Measurement(Backend& backend, Collective collective, std::size_t bytes)
      : backend_(backend),
        ranks_(backend.size()),
        bytes_(bytes),
        trial_(collective, bytes, backend.rank(), ranks_) {}

  /// Makes one call on new data, which nothing that earlier calls left behind can match.
  void check() {
    trial_.fill(++seed_);
    calls_since_fill_ = 0;
    const int root = root_;
    time_batch(1);
    if (backend_.largest(trial_.correct(root) ? 0 : 1) != 0) {
      throw std::runtime_error("wrong result at " + std::to_string(bytes_) + " bytes");
    }
  }

  /// The median over batches of the seconds per call.
  double median(double seconds) {
    const int most_calls = std::min(kMaxBatchCalls, trial_.calls_per_fill());
    int calls = 1;
    // Doubling the batch is also the warm-up.
    while (time_batch(calls) < kBatchSeconds && calls < most_calls) {
      calls = std::min(2 * calls, most_calls);
    }
    std::vector<double> samples;
    const auto start = Clock::now();
    while (samples.size() < kMinBatches || backend_.largest(seconds_since(start)) < seconds) {
      samples.push_back(time_batch(calls) / calls);
    }
    std::ranges::sort(samples);
    return samples[samples.size() / 2];
  }

 private:
  /// The seconds that the slowest rank takes for this many calls in a row.
  double time_batch(int calls) {
    if (calls_since_fill_ + calls > trial_.calls_per_fill()) {
      trial_.fill(seed_);
      calls_since_fill_ = 0;
    }
    calls_since_fill_ += calls;
    // A rank may sleep through the first meeting; all leave the second together.
    backend_.largest(0);
    backend_.largest(0);
    const auto start = Clock::now();
    for (int i = 0; i < calls; ++i) {
      backend_.run(trial_.call(root_));
      // With a fixed root, a broadcast could run ahead of its receivers.
      if (++root_ == ranks_) root_ = 0;
    }
    return backend_.largest(seconds_since(start));
  }

  Backend& backend_;
  int ranks_;
  std::size_t bytes_;
  Trial trial_;
  std::uint32_t seed_ = 0;
  std::int64_t calls_since_fill_ = 0;
  int root_ = 0;
};

}  // namespace

int run_benchmark(Backend& backend, int argc, char** argv) try {
  const Options options = parse_options(argc, argv);
  for (const std::size_t bytes : options.sizes) {
    Measurement measurement(backend, options.collective, bytes);
    measurement.check();
    const double seconds = measurement.median(options.seconds);
    measurement.check();
    if (backend.rank() == 0) {
      std::printf("%s,%zu,%.4f\n", name_of(options.collective), bytes, seconds * 1e6);
      std::fflush(stdout);
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}

}  // namespace bench
