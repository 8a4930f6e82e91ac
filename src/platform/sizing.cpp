#include "platform/sizing.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <mutex>

#include "base/handles.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "base/tuning.hpp"
#include "platform/cgroup.hpp"
#include "platform/cpus.hpp"

namespace closeranks::internal {
namespace {

// The launcher's CPUs are those of the whole job.
int count_cpus_of_parent() {
  cpu_set_t cpus;
  return sched_getaffinity(getppid(), sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 0;
}

int choose_threads(const std::vector<int>& cpus, int cpus_of_job, int ranks) {
  if (const auto chosen = read_settings().threads) return *chosen;
  const auto own_cpus = static_cast<int>(cpus.size());
  if (threads_for(own_cpus, cpus_of_job, std::nullopt, ranks) == 1) return 1;
  const auto cores = static_cast<int>(read_cores(cpus).size());
  return threads_for(cores, cpus_of_job * cores / own_cpus, read_cpu_quota(), ranks);
}

}  // namespace

Caches Caches::of(int cpu, const std::filesystem::path& root) {
  Caches caches;
  int last_level = 1;
  for (int index = 0;; ++index) {
    const auto folder = root / concat("sys/devices/system/cpu/cpu", cpu, "/cache/index", index);
    int level = 0;
    if (!(std::ifstream(folder / "level") >> level)) return caches;
    std::size_t kibibytes = 0;
    if (!(std::ifstream(folder / "size") >> kibibytes) || kibibytes == 0) continue;
    if (level == 2) caches.second_level = kibibytes << 10;
    if (level > last_level) caches.last_level = kibibytes << 10;
    last_level = std::max(level, last_level);
  }
}

int threads_for(int allowed_cores, int cores_of_job, std::optional<double> quota, int ranks) {
  const double usable = std::min<double>(cores_of_job, quota.value_or(cores_of_job));
  const int own = std::min(allowed_cores, static_cast<int>(usable / ranks));
  return std::clamp(own / 2, 1, tuning::kMostThreads);
}

const Sizing& Sizing::of_process(int ranks) {
  struct Memo {
    std::mutex mutex;
    std::optional<Sizing> sizing;
  };
  auto& memo = per_process<Memo>();
  const std::lock_guard lock(memo.mutex);
  if (!memo.sizing) {
    const std::vector<int> cpus = allowed_cpus();
    const Caches caches = Caches::of(cpus.front());
    const int cpus_of_job = std::max(static_cast<int>(cpus.size()), count_cpus_of_parent());
    const int threads = choose_threads(cpus, cpus_of_job, ranks);
    memo.sizing = {std::min(tuning::piece_for(caches.second_level) * threads, tuning::kLargestSlot),
                   tuning::stream_from(caches.last_level, ranks), threads, ranks > cpus_of_job};
  }
  return *memo.sizing;
}

}  // namespace closeranks::internal
