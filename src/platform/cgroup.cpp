#include "platform/cgroup.hpp"

#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace closeranks::internal {
namespace {

namespace fs = std::filesystem;

enum class Version { v1, v2 };

struct Mount {
  Version version;
  fs::path top_group;
  fs::path directory;
};

bool lists(const std::string& controllers, const std::string& controller) {
  return ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
}

std::vector<Mount> read_mounts(const fs::path& root, const std::string& controller) {
  std::vector<Mount> mounts;
  std::ifstream file(root / "proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields(line);
    std::string skipped, top_group, mount_point, type, options;
    fields >> skipped >> skipped >> skipped >> top_group >> mount_point;
    while (fields >> skipped && skipped != "-") continue;
    fields >> type >> skipped >> options;
    if (type == "cgroup2" || (type == "cgroup" && lists(options, controller))) {
      mounts.push_back({type == "cgroup2" ? Version::v2 : Version::v1, top_group,
                        root / fs::path(mount_point).relative_path()});
    }
  }
  return mounts;
}

fs::path read_own_group(const fs::path& root, Version version, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id, controllers, group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, group)) {
    if (version == Version::v2 ? controllers.empty() : lists(controllers, controller)) {
      return group;
    }
  }
  return {};
}

std::optional<double> read_cpu_limit(const fs::path& directory, Version version) {
  // "No limit" is "max" in v2, which reads as 0, and -1 in v1.
  double quota = 0;
  double period = 0;
  if (version == Version::v2) {
    std::ifstream(directory / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(directory / "cpu.cfs_quota_us") >> quota;
    std::ifstream(directory / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

std::optional<std::uint64_t> read_byte_limit(const fs::path& directory, Version version) {
  // "No limit" is "max" in v2, which reads as 0, and nearly 2^63 in v1.
  std::uint64_t bytes = 0;
  std::ifstream(directory / (version == Version::v2 ? "memory.max" : "memory.limit_in_bytes")) >>
      bytes;
  if (bytes == 0 || bytes >= std::uint64_t{1} << 62) return std::nullopt;
  return bytes;
}

template <class Limit>
std::optional<Limit> tightest_limit(const fs::path& root, const std::string& controller,
                                    std::optional<Limit> (*read_limit)(const fs::path&, Version)) {
  std::optional<Limit> tightest;
  for (const Mount& mount : read_mounts(root, controller)) {
    // A container's mount starts at its own group, not at the top of the hierarchy.
    const auto descent =
        read_own_group(root, mount.version, controller).lexically_relative(mount.top_group);
    if (descent.empty() || *descent.begin() == "..") continue;
    fs::path directory = mount.directory;
    for (const auto& step : "." / descent) {
      directory /= step;
      const auto limit = read_limit(directory, mount.version);
      if (limit && (!tightest || *limit < *tightest)) tightest = limit;
    }
  }
  return tightest;
}

}  // namespace

std::optional<double> read_cpu_quota(const fs::path& root) {
  return tightest_limit(root, "cpu", read_cpu_limit);
}

std::optional<std::uint64_t> read_memory_limit(const fs::path& root) {
  return tightest_limit(root, "memory", read_byte_limit);
}

}  // namespace closeranks::internal
