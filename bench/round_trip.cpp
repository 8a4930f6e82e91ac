// Prints the microseconds that a flag takes to the second CPU and back. No collective is faster
// than half of it, and on a virtual machine it changes whenever the host moves the CPUs.

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

namespace {

constexpr int kBatches = 21;
constexpr int kTripsPerBatch = 500;

struct alignas(128) Flag {
  std::atomic<int> trip{0};

  void raise(int number) { trip.store(number, std::memory_order_release); }
  void await(int number) const {
    while (trip.load(std::memory_order_acquire) < number) {
    }
  }
};

std::vector<int> allowed_cpus() {
  cpu_set_t set{};
  sched_getaffinity(0, sizeof set, &set);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

void move_to(int cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
}

}  // namespace

int main() {
  const std::vector<int> cpus = allowed_cpus();
  if (cpus.size() < 2) {
    std::fprintf(stderr, "error: a round trip needs two CPUs\n");
    return 1;
  }
  Flag there;
  Flag back;
  const std::jthread echo([&] {
    move_to(cpus[1]);
    for (int trip = 1; trip <= kBatches * kTripsPerBatch; ++trip) {
      there.await(trip);
      back.raise(trip);
    }
  });
  move_to(cpus[0]);
  std::array<std::chrono::duration<double, std::micro>, kBatches> batches{};
  int trip = 0;
  for (auto& batch : batches) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kTripsPerBatch; ++i) {
      there.raise(++trip);
      back.await(trip);
    }
    batch = std::chrono::steady_clock::now() - start;
  }
  std::ranges::sort(batches);
  std::printf("%.4f\n", batches[kBatches / 2].count() / kTripsPerBatch);
}
