// The measuring loop, which is the same for every back end.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "backend.hpp"
#include "options.hpp"
#include "placement.hpp"
#include "trial.hpp"

namespace bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kBatchSeconds = 2e-3;
constexpr int kMaxBatchCalls = 1000;
constexpr std::size_t kMinBatches = 3;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// The least sample that this share of them does not exceed.
double percentile(std::vector<double>& samples, double share) {
  std::ranges::sort(samples);
  const double place = std::ceil(share * static_cast<double>(samples.size()));
  return samples[static_cast<std::size_t>(place) - 1];
}

/// In seconds.
struct Times {
  /// Over batches, of the slowest rank's time per call.
  double median;
  /// Over single calls, on the rank where it is highest.
  double p99;
  /// Of a flag, as the median over batches.
  double round_trip;
};

class Measurement {
 public:
  Measurement(Backend& backend, Collective collective, std::size_t bytes, bool out_of_place)
      : backend_(backend),
        ranks_(backend.size()),
        bytes_(bytes),
        trial_(collective, bytes, backend.rank(), ranks_, out_of_place) {}

  /// Makes one call on new data, which nothing that earlier calls left behind can match.
  void check() {
    trial_.fill(++seed_);
    calls_since_fill_ = 1;
    const int root = root_;
    call();
    if (backend_.largest(trial_.correct(root) ? 0 : 1) != 0) {
      throw std::runtime_error("wrong result at " + std::to_string(bytes_) + " bytes");
    }
  }

  Times measure(Buffers buffers, double seconds, Placement& placement) {
    placement.await();
    const int most_calls = std::min(kMaxBatchCalls, trial_.calls_per_fill());
    int calls = 1;
    // Doubling the batch is also the warm-up.
    while (time_each(calls, buffers) < kBatchSeconds && calls < most_calls) {
      calls = std::min(2 * calls, most_calls);
    }
    single_calls_.clear();
    // Reading the clock takes a good part of a small call, so warm batches run without it too.
    const bool untimed_too = buffers == Buffers::warm && calls > 1;
    std::vector<double> batches;
    std::vector<double> round_trips;
    placement.await();
    for (double spent = 0; batches.size() < kMinBatches || spent < seconds;) {
      const auto start = Clock::now();
      const double timed = time_each(calls, buffers);
      const double batch = untimed_too ? time_together(calls) : timed;
      const double elapsed = backend_.largest(seconds_since(start));
      if (placement.acceptable()) {
        batches.push_back(batch / calls);
        round_trips.push_back(placement.round_trip());
        spent += elapsed;
      } else {
        single_calls_.resize(single_calls_.size() - calls);
        placement.await(elapsed);
      }
    }
    return {percentile(batches, 0.5), backend_.largest(percentile(single_calls_, 0.99)),
            percentile(round_trips, 0.5)};
  }

 private:
  void call() {
    backend_.run(trial_.call(root_));
    // With a fixed root, a broadcast could run ahead of its receivers.
    if (++root_ == ranks_) root_ = 0;
  }

  void start_batch(int calls) {
    if (calls_since_fill_ + calls > trial_.calls_per_fill()) {
      trial_.rewrite();
      calls_since_fill_ = 0;
    }
    calls_since_fill_ += calls;
    // A rank may sleep through the first barrier; all leave the second together.
    backend_.largest(0);
    backend_.largest(0);
  }

  /// The seconds that the slowest rank takes for this many calls in a row.
  double time_together(int calls) {
    start_batch(calls);
    const auto start = Clock::now();
    for (int i = 0; i < calls; ++i) call();
    return backend_.largest(seconds_since(start));
  }

  /// The same with each call timed and recorded, and the writing of fresh inputs left out.
  double time_each(int calls, Buffers buffers) {
    single_calls_.resize(single_calls_.size() + calls);
    if (buffers == Buffers::fresh) trial_.rewrite();
    start_batch(calls);
    double total = 0;
    for (double& seconds : std::span(single_calls_).last(calls)) {
      if (buffers == Buffers::fresh && total > 0) trial_.rewrite();
      const auto start = Clock::now();
      call();
      seconds = seconds_since(start);
      total += seconds;
    }
    return backend_.largest(total);
  }

  Backend& backend_;
  int ranks_;
  std::size_t bytes_;
  Trial trial_;
  std::uint32_t seed_ = 0;
  std::int64_t calls_since_fill_ = 0;
  int root_ = 0;
  std::vector<double> single_calls_;
};

void report(Backend& backend, Placement& placement, const Options& options, Collective collective,
            std::size_t bytes) {
  Measurement measurement(backend, collective, bytes, options.out_of_place);
  measurement.check();
  for (const Buffers buffers : options.buffers) {
    const Times times = measurement.measure(buffers, options.seconds, placement);
    if (backend.rank() != 0) continue;
    std::printf("%s,%s,%zu,%.4f,%.4f,%.4f\n", name_of(collective), name_of(buffers), bytes,
                times.median * 1e6, times.p99 * 1e6, times.round_trip * 1e6);
    std::fflush(stdout);
  }
  measurement.check();
}

}  // namespace

int run_benchmark(Backend& backend, int argc, char** argv) try {
  const Options options = parse_options(argc, argv);
  Placement placement(backend, options);
  for (const Collective collective : options.collectives) {
    for (const std::size_t bytes : options.sizes) {
      report(backend, placement, options, collective, bytes);
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}

}  // namespace bench
