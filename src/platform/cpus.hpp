#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace closeranks::internal {

/// The usable hardware threads of one physical core.
struct Core {
  int node = 0;
  std::vector<int> cpus;

  bool operator==(const Core&) const = default;
};

/// One rank's part of the host.
struct CpuShare {
  std::vector<int> cpus;  ///< Ascending; empty if the rank should not be pinned.
  int threads = 1;        ///< How many compute threads the share can keep busy.

  bool operator==(const CpuShare&) const = default;
};

/// The calling thread's affinity mask, ascending.
std::vector<int> allowed_cpus();

/// Groups `cpus` into cores, by the sysfs under `root`. A CPU that sysfs does not describe counts
/// as a core of node 0.
std::vector<Core> read_cores(const std::vector<int>& cpus, const std::filesystem::path& root = "/");

/// Gives each rank CPUs of its own, or pins nobody if there are too few. Ranks split a core only
/// when they outnumber the cores, and span nodes only when the nodes outnumber them. Consecutive
/// ranks are neighbours. `quota` is in CPUs, and limits the threads only.
std::vector<CpuShare> share_cores(const std::vector<Core>& cores, int ranks,
                                  std::optional<double> quota = std::nullopt);

/// Deals `shares` out anew, so that as many ranks as can get one on the NUMA node that `wanted`
/// names for them. No share changes, so a rank that makes no use of its accelerator loses nothing.
std::vector<CpuShare> deal_by_node(const std::vector<CpuShare>& shares,
                                   const std::vector<Core>& cores,
                                   const std::vector<std::optional<int>>& wanted);

}  // namespace closeranks::internal
