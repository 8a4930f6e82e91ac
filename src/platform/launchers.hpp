#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace closeranks::internal {

inline constexpr int kMostRanksInJob = 1 << 20;

/// What a launcher's variables say about this process.
struct Launch {
  enum class Hosts : std::uint8_t { unknown, one, several };

  int rank = 0;
  int size = 1;
  Hosts hosts = Hosts::unknown;
  std::string id;         ///< Tells this launch from others. Empty if the launcher has none.
  std::string host_list;  ///< In Slurm's notation, and only under Slurm.
  const char* launcher = "none";
  const char* variable = nullptr;  ///< One that the launcher has set, if there is a launcher.
};

/// The innermost launcher: torchrun or the like, then mpirun, then srun. A world of one without.
/// Throws std::invalid_argument if that would be a world of one whose process has peers.
Launch read_launch();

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

/// The first name in a Slurm host list, such as node01 in "node[01-03,7],gpu[1-2]x[3-4]". Nothing
/// if the list is malformed.
std::optional<std::string> first_host(const std::string& host_list);

}  // namespace closeranks::internal
