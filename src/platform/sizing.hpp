#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace closeranks::internal {

/// The sizes of one CPU's data caches, or typical ones where sysfs under `root` does not say.
struct Caches {
  static Caches of(int cpu, const std::filesystem::path& root = "/");

  std::size_t second_level = std::size_t{512} << 10;
  std::size_t last_level = std::size_t{32} << 20;
};

/// How many threads a rank uses for a large message: half of the cores that are its own. Those are
/// no more than it may run on, nor than its share of the job's cores or of the quota.
int threads_for(int allowed_cores, int cores_of_job, std::optional<double> quota, int ranks);

/// How this process cuts up and moves large messages.
struct Sizing {
  /// The first call decides, which is that for the whole job, with its `ranks` on this machine.
  static const Sizing& of_process(int ranks);

  std::size_t piece;
  std::size_t stream_from;
  int threads;
  /// Whether the machine has more ranks than CPUs, so that a rank behind a link may need this
  /// one's.
  bool oversubscribed;
};

}  // namespace closeranks::internal
