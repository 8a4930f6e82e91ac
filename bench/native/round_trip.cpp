// Prints several times the microseconds that a flag takes to the second CPU and back. The naps in
// between let the host of a virtual machine move the CPUs, as it will during a benchmark.

#include <sched.h>

#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "ping_pong.hpp"

namespace {

constexpr int kSamples = 9;
constexpr std::chrono::milliseconds kNap{3};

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
  bench::PingPong ping_pong;
  move_to(cpus[0]);
  for (int i = 0; i < kSamples; ++i) {
    std::this_thread::sleep_for(kNap);
    const std::jthread other([&] {
      move_to(cpus[1]);
      ping_pong.answer();
    });
    std::this_thread::yield();  // it starts on this CPU
    std::printf("%.4f\n", ping_pong.serve() * 1e6);
  }
}
