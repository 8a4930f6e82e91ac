// The measurement of a recovery, which is the same for every back end.

#include <csignal>
#include <cstdio>
#include <ctime>
#include <exception>
#include <stdexcept>
#include <string>

#include "recovery.hpp"
#include "trial.hpp"

namespace bench {
namespace {

constexpr int kWarmUpCalls = 200;
constexpr double kSecondsToLive = 0.05;

// All ranks are on one host, so they share this clock.
double monotonic_seconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

// The kernel sends the signal, so it comes on time and wherever the rank happens to be.
void die_at(double seconds) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  itimerspec moment{};
  moment.it_value.tv_sec = static_cast<time_t>(seconds);
  moment.it_value.tv_nsec =
      static_cast<long>((seconds - static_cast<double>(moment.it_value.tv_sec)) * 1e9);
  timer_t timer{};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 ||
      timer_settime(timer, TIMER_ABSTIME, &moment, nullptr) != 0) {
    throw std::runtime_error("cannot set a timer");
  }
}

class Sum {
 public:
  Sum(std::size_t bytes, int rank, int ranks)
      : trial_(Collective::all_reduce, bytes, rank, ranks, /*out_of_place=*/true) {
    trial_.fill(ranks);
  }

  bool try_on(Survivor& survivor) const {
    return survivor.try_sum(trial_.call(0).input, trial_.call(0).output);
  }
  bool correct() const { return trial_.correct(0); }

 private:
  Trial trial_;
};

}  // namespace

int run_recovery(Survivor& survivor, int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: VICTIM BYTES");
  const int victim = std::stoi(argv[1]);
  const std::size_t bytes = std::stoul(argv[2]);
  const int rank = survivor.rank();
  const int size = survivor.size();
  if (size < 2 || victim < 0 || victim >= size) throw std::invalid_argument("no such victim");
  const Sum before(bytes, rank, size);
  const Sum after(bytes, rank - (rank > victim ? 1 : 0), size - 1);

  for (int i = 0; i < kWarmUpCalls; ++i) before.try_on(survivor);
  if (!before.correct()) throw std::runtime_error("wrong result before the kill");
  const double killed = survivor.largest(monotonic_seconds() + kSecondsToLive);
  if (rank == victim) die_at(killed);
  while (before.try_on(survivor)) {
  }
  const double noticed = monotonic_seconds();
  do {
    survivor.shrink();
  } while (!after.try_on(survivor));
  const double recovered = monotonic_seconds();

  const bool right = survivor.size() == size - 1 && after.correct();
  if (survivor.largest(right ? 0 : 1) != 0) throw std::runtime_error("wrong result after the kill");
  const double to_error = survivor.largest(noticed - killed);
  const double to_result = survivor.largest(recovered - killed);
  if (survivor.rank() == 0) {
    std::printf("recovery,%zu,%.1f,%.1f\n", bytes, to_error * 1e6, to_result * 1e6);
    std::fflush(stdout);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}

}  // namespace bench
