#include "platform/cpus.hpp"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "base/text.hpp"

namespace closeranks::internal {
namespace {

namespace fs = std::filesystem;

using Cores = std::vector<Core>;

constexpr int kMaxCpus = 1 << 16;

int node_of(const fs::path& cpu_directory) {
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(cpu_directory, missing)) {
    const std::string name = entry.path().filename();
    int node = 0;
    if (name.starts_with("node") && std::istringstream(name.substr(4)) >> node) return node;
  }
  return 0;
}

// Identifies a core across packages, which core_id does not.
int lowest_sibling_of(int cpu, const fs::path& cpu_directory) {
  std::ifstream siblings(cpu_directory / "topology/thread_siblings_list");
  int lowest = 0;
  return siblings >> lowest ? lowest : cpu;
}

/// Cuts `items` into consecutive runs whose lengths differ by one at most.
template <class Item>
std::vector<std::span<const Item>> split_evenly(const std::vector<Item>& items, std::size_t parts) {
  std::vector<std::span<const Item>> runs;
  for (std::span<const Item> rest(items); parts > 0; --parts) {
    runs.push_back(rest.first((rest.size() + parts - 1) / parts));
    rest = rest.subspan(runs.back().size());
  }
  return runs;
}

/// How many ranks each group hosts. The slowest rank sets a job's pace, so each in turn goes where
/// it gets the most.
std::vector<std::size_t> apportion(const std::vector<std::size_t>& sizes, std::size_t ranks) {
  std::vector<std::size_t> hosted(sizes.size());
  const auto appeal = [&](std::size_t group) {
    return std::pair(static_cast<double>(sizes[group]) / (hosted[group] + 1), hosted[group] == 0);
  };
  for (; ranks > 0; --ranks) {
    std::size_t best = 0;
    for (std::size_t group = 1; group < sizes.size(); ++group) {
      if (appeal(group) > appeal(best)) best = group;
    }
    ++hosted[best];
  }
  return hosted;
}

std::vector<Cores> group_by_node(const Cores& cores) {
  std::map<int, Cores> by_id;
  for (const Core& core : cores) by_id[core.node].push_back(core);
  std::vector<Cores> nodes;
  nodes.reserve(by_id.size());
  for (auto& entry : by_id) nodes.push_back(std::move(entry.second));
  return nodes;
}

CpuShare share_of(std::span<const Core> cores) {
  CpuShare share{.threads = static_cast<int>(cores.size())};
  for (const Core& core : cores) {
    share.cpus.insert(share.cpus.end(), core.cpus.begin(), core.cpus.end());
  }
  std::sort(share.cpus.begin(), share.cpus.end());
  return share;
}

std::vector<CpuShare> share_whole_nodes(const std::vector<Cores>& nodes, std::size_t ranks) {
  std::vector<CpuShare> shares;
  for (const auto run : split_evenly(nodes, ranks)) {
    Cores cores;
    for (const Cores& node : run) cores.insert(cores.end(), node.begin(), node.end());
    shares.push_back(share_of(cores));
  }
  return shares;
}

std::vector<CpuShare> share_whole_cores(const std::vector<Cores>& nodes, std::size_t ranks) {
  std::vector<std::size_t> sizes(nodes.size());
  for (std::size_t node = 0; node < nodes.size(); ++node) sizes[node] = nodes[node].size();
  const auto hosted = apportion(sizes, ranks);
  std::vector<CpuShare> shares;
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    for (const auto run : split_evenly(nodes[node], hosted[node])) shares.push_back(share_of(run));
  }
  return shares;
}

std::vector<CpuShare> share_hardware_threads(const std::vector<Cores>& nodes, std::size_t ranks) {
  Cores cores;
  for (const Cores& node : nodes) cores.insert(cores.end(), node.begin(), node.end());
  std::vector<std::size_t> sizes(cores.size());
  for (std::size_t core = 0; core < cores.size(); ++core) sizes[core] = cores[core].cpus.size();
  const auto hosted = apportion(sizes, ranks);
  std::vector<CpuShare> shares;
  for (std::size_t core = 0; core < cores.size(); ++core) {
    for (const auto run : split_evenly(cores[core].cpus, hosted[core])) {
      shares.push_back({.cpus = {run.begin(), run.end()}});
    }
  }
  return shares;
}

std::vector<CpuShare> share_without_quota(const Cores& cores, std::size_t ranks) {
  if (ranks > share_of(cores).cpus.size()) return std::vector<CpuShare>(ranks);
  const auto nodes = group_by_node(cores);
  if (ranks > cores.size()) return share_hardware_threads(nodes, ranks);
  if (ranks >= nodes.size()) return share_whole_cores(nodes, ranks);
  return share_whole_nodes(nodes, ranks);
}

}  // namespace

std::vector<int> allowed_cpus() {
  // The kernel refuses a mask that is smaller than its own, and one cpu_set_t may be.
  std::vector<cpu_set_t> mask(kMaxCpus / CPU_SETSIZE);
  const std::size_t bytes = mask.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, mask.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "sched_getaffinity");
  }
  std::vector<int> cpus;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, bytes, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<Core> read_cores(const std::vector<int>& cpus, const fs::path& root) {
  std::map<int, Core> by_lowest_sibling;
  for (const int cpu : cpus) {
    const auto directory = root / concat("sys/devices/system/cpu/cpu", cpu);
    Core& core = by_lowest_sibling[lowest_sibling_of(cpu, directory)];
    core.node = node_of(directory);
    core.cpus.push_back(cpu);
  }
  Cores cores;
  cores.reserve(by_lowest_sibling.size());
  for (auto& entry : by_lowest_sibling) cores.push_back(std::move(entry.second));
  return cores;
}

std::vector<CpuShare> share_cores(const std::vector<Core>& cores, int ranks,
                                  std::optional<double> quota) {
  if (ranks < 1) throw std::invalid_argument(concat("cannot share cores among ", ranks, " ranks"));
  auto shares = share_without_quota(cores, ranks);
  if (!quota) return shares;
  for (CpuShare& share : shares) {
    share.threads = static_cast<int>(std::clamp<double>(*quota / ranks, 1, share.threads));
  }
  return shares;
}

std::vector<CpuShare> deal_by_node(const std::vector<CpuShare>& shares,
                                   const std::vector<Core>& cores,
                                   const std::vector<std::optional<int>>& wanted) {
  const auto reaches = [&](const CpuShare& share, std::optional<int> node) {
    return std::ranges::any_of(cores, [&](const Core& core) {
      return core.node == node &&
             std::ranges::find_first_of(core.cpus, share.cpus) != core.cpus.end();
    });
  };
  std::vector<CpuShare> left = shares;
  std::vector<CpuShare> dealt(shares.size());
  std::vector<std::size_t> unserved;
  for (std::size_t rank = 0; rank < dealt.size(); ++rank) {
    const auto node = rank < wanted.size() ? wanted[rank] : std::nullopt;
    const auto near = !node ? left.end() : std::ranges::find_if(left, [&](const CpuShare& share) {
      return reaches(share, node);
    });
    if (near == left.end()) {
      unserved.push_back(rank);
      continue;
    }
    dealt[rank] = *near;
    left.erase(near);
  }
  for (std::size_t index = 0; index < left.size(); ++index) dealt[unserved[index]] = left[index];
  return dealt;
}

}  // namespace closeranks::internal
