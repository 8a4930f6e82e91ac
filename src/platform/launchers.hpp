#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace closeranks::internal {

inline constexpr int kMostRanksInJob = 1 << 20;

/// What a launcher's variables say about this process.
struct Launch {
  enum class Hosts : std::uint8_t { unknown, one, several };

  int rank = 0;
  int size = 1;
  Hosts hosts = Hosts::unknown;
  std::string id;  ///< Tells this launch from others. Empty if the launcher has none.
  /// Where rank 0 may be, likeliest first. Only Slurm tells.
  std::vector<std::string> first_hosts;
  const char* launcher = "none";
  const char* variable = nullptr;  ///< One that the launcher has set, if there is a launcher.
};

/// The innermost launcher: torchrun or the like, then mpirun, then srun. A world of one without.
/// Throws std::invalid_argument if that would be a world of one whose process has peers.
Launch read_launch();

/// Call it before rewriting RANK and its kin for a change of members. The launcher and newcomers
/// go on knowing this process by the launch as it was, which original_launch() then returns.
void keep_launch();
Launch original_launch();

/// A rank's place among those of its host.
struct LocalPlace {
  int rank = 0;
  int size = 1;
  int hosts = 1;  ///< Of the job, if all have as many ranks.
};

/// From the launcher's variables. Throws std::invalid_argument if they do not give it.
LocalPlace read_local_place();

/// Throws std::invalid_argument if the variable holds anything but a whole number.
std::optional<int> read_number(const char* name);

}  // namespace closeranks::internal
