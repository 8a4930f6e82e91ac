#include "platform/launchers.hpp"

#include <unistd.h>

#include <charconv>
#include <fstream>
#include <sstream>
#include <stdexcept>

#include "base/settings.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

using Hosts = Launch::Hosts;

constexpr int kMostRanks = 1 << 20;
constexpr const char* kDigits = "0123456789";
// The step in which salloc runs its shell. It has srun's variables, but is one process.
constexpr const char* kInteractiveStep = "4294967290";

std::string text_of(const char* name) { return environment_value(name).value_or(""); }

std::optional<Launch> read_ranks(const char* rank_name, const char* size_name,
                                 const char* local_size_name = nullptr) {
  const auto rank = read_number(rank_name);
  const auto size = read_number(size_name);
  if (!rank && !size) return std::nullopt;
  if (!rank) throw std::invalid_argument(concat(size_name, " is set but ", rank_name, " is not"));
  if (!size) throw std::invalid_argument(concat(rank_name, " is set but ", size_name, " is not"));
  const auto refuse = [&](const char* name, int value) {
    throw std::invalid_argument(
        concat(name, " is ", value, ", but ", size_name, " is only ", *size));
  };
  if (*size > kMostRanks) {
    throw std::invalid_argument(
        concat(size_name, " is ", *size, ", but a job takes at most ", kMostRanks));
  }
  if (*rank >= *size) refuse(rank_name, *rank);
  Launch launch{*rank, *size};
  if (const auto local = local_size_name ? read_number(local_size_name) : std::nullopt) {
    if (*local > *size) refuse(local_size_name, *local);
    launch.hosts = *local == *size ? Hosts::one : Hosts::several;
  }
  return launch;
}

std::optional<Launch> read_open_mpi() {
  auto launch =
      read_ranks("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE");
  if (launch) launch->id = text_of("PMIX_NAMESPACE");
  return launch;
}

// Hydra names its jobs in no variable, but starts one proxy for each job and host.
std::string find_hydra_proxy() {
  for (pid_t process = getppid(); process > 1;) {
    std::string status;
    std::getline(std::ifstream(concat("/proc/", process, "/stat")), status);
    if (status.find("(hydra_pmi_proxy)") != std::string::npos) return concat("hydra-", process);
    char state = 0;
    if (!(std::istringstream(status.substr(status.rfind(')') + 1)) >> state >> process)) break;
  }
  return "";
}

std::optional<Launch> read_pmi() {
  if (!environment_value("PMI_SIZE")) return std::nullopt;
  auto launch = read_ranks("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS");
  if (launch && launch->hosts == Hosts::one) launch->id = find_hydra_proxy();
  return launch;
}

std::optional<Launch> read_srun() {
  // A batch script has SLURM_PROCID and SLURM_NTASKS too, but none of the step's variables.
  const std::string step = text_of("SLURM_STEP_ID");
  if (!environment_value("SLURM_STEP_NUM_TASKS") || step == kInteractiveStep) return std::nullopt;
  auto launch = read_ranks("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (!launch) return launch;
  if (const auto nodes = read_number("SLURM_STEP_NUM_NODES")) {
    launch->hosts = *nodes == 1 ? Hosts::one : Hosts::several;
  }
  if (const auto job = environment_value("SLURM_JOB_ID")) launch->id = concat(*job, ".", step);
  launch->host_list = text_of("SLURM_STEP_NODELIST");
  return launch;
}

// In an allocation, mpirun starts its daemons with srun, and srun may set PMI's variables itself.
std::optional<Launch> read_cluster_launcher() {
  auto open_mpi = read_open_mpi();
  auto hydra = environment_value("MPI_LOCALNRANKS") ? read_pmi() : std::nullopt;
  if (open_mpi && hydra && (open_mpi->rank != hydra->rank || open_mpi->size != hydra->size)) {
    throw std::invalid_argument(
        concat("two launchers conflict: OMPI_COMM_WORLD_RANK and OMPI_COMM_WORLD_SIZE say rank ",
               open_mpi->rank, " of ", open_mpi->size, ", but PMI_RANK and PMI_SIZE say rank ",
               hydra->rank, " of ", hydra->size));
  }
  if (open_mpi) return open_mpi;
  if (hydra) return hydra;
  if (auto srun = read_srun()) return srun;
  return read_pmi();
}

/// Whether `text` is like "01-03,7".
bool valid_ranges(const std::string& text) {
  std::istringstream ranges(text + ",");
  for (std::string range; std::getline(ranges, range, ',');) {
    if (const auto dash = range.find('-'); dash > 0 && dash < range.size() - 1)
      range.erase(dash, 1);
    if (range.empty() || range.find_first_not_of(kDigits) != std::string::npos) return false;
  }
  return true;
}

}  // namespace

Launch read_launch() {
  if (!environment_value("RANK")) {
    // Batch scripts often export WORLD_SIZE and leave the rank to srun.
    const auto size = read_number("WORLD_SIZE");
    Launch launch = read_cluster_launcher().value_or(Launch());
    if (size.value_or(launch.size) == launch.size) return launch;
    throw std::invalid_argument(
        concat("WORLD_SIZE is set but RANK is not",
               launch.size == 1
                   ? ""
                   : concat(", and it conflicts with the launcher's ", launch.size, " ranks")));
  }
  Launch launch = read_ranks("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE").value_or(Launch());
  launch.id = text_of("TORCHELASTIC_RUN_ID");
  if (!launch.id.empty() || launch.size == 1) return launch;
  // A wrapper script has copied the rank, and the launcher around it still knows the hosts.
  if (auto outer = read_cluster_launcher(); outer && outer->size == launch.size) {
    outer->rank = launch.rank;
    if (outer->hosts == Hosts::unknown) outer->hosts = launch.hosts;
    return *outer;
  }
  return launch;
}

std::optional<int> read_number(const char* name) {
  const auto text = environment_value(name);
  if (!text) return std::nullopt;
  int number = 0;
  const char* end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, number);
  if (error != std::errc() || stop != end || number < 0) {
    throw std::invalid_argument(concat(name, " is '", *text, "', which is not a whole number"));
  }
  return number;
}

std::optional<std::string> first_host(const std::string& host_list) {
  std::string host;
  for (std::size_t at = 0; at < host_list.size() && host_list[at] != ','; ++at) {
    if (host_list[at] == ']') return std::nullopt;
    if (host_list[at] != '[') {
      host += host_list[at];
      continue;
    }
    const auto close = host_list.find(']', at);
    const std::string ranges = host_list.substr(at + 1, close - at - 1);
    if (close == std::string::npos || !valid_ranges(ranges)) return std::nullopt;
    host += ranges.substr(0, ranges.find_first_not_of(kDigits));
    at = close;
  }
  return host.empty() ? std::nullopt : std::optional(host);
}

}  // namespace closeranks::internal
