#include "platform/launchers.hpp"

#include <unistd.h>

#include <mutex>
#include <stdexcept>
#include <utility>

#include "base/handles.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "platform/ancestry.hpp"
#include "platform/parsing.hpp"
#include "platform/peer_signs.hpp"
#include "platform/slurm.hpp"

namespace closeranks::internal {
namespace {

using Hosts = Launch::Hosts;

std::string text_of(const char* name) { return environment_value(name).value_or(""); }

std::optional<Launch> read_ranks(const char* launcher, const char* rank_name, const char* size_name,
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
  if (*size > kMostRanksInJob) {
    throw std::invalid_argument(
        concat(size_name, " is ", *size, ", but a job takes at most ", kMostRanksInJob));
  }
  if (*rank >= *size) refuse(rank_name, *rank);
  Launch launch{.rank = *rank, .size = *size, .launcher = launcher, .variable = size_name};
  if (const auto local = local_size_name ? read_number(local_size_name) : std::nullopt) {
    if (*local > *size) refuse(local_size_name, *local);
    launch.hosts = *local == *size ? Hosts::one : Hosts::several;
  }
  return launch;
}

std::optional<Launch> read_open_mpi() {
  auto launch = read_ranks("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                           "OMPI_COMM_WORLD_LOCAL_SIZE");
  if (launch) launch->id = text_of("PMIX_NAMESPACE");
  return launch;
}

// Hydra names its jobs in no variable, but starts one proxy for each job and host.
std::string find_hydra_proxy() {
  for (auto process = Ancestor::of(getppid()); process; process = Ancestor::of(process->parent)) {
    if (process->name == "hydra_pmi_proxy") return concat("hydra-", process->pid);
  }
  return "";
}

std::optional<Launch> read_pmi() {
  if (!environment_value("PMI_SIZE")) return std::nullopt;
  auto launch = read_ranks("PMI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS");
  if (launch && launch->hosts == Hosts::one) launch->id = find_hydra_proxy();
  return launch;
}

std::optional<Launch> read_srun() {
  // A batch script has SLURM_PROCID and SLURM_NTASKS too, but none of the step's variables.
  const std::string step = text_of("SLURM_STEP_ID");
  if (!environment_value("SLURM_STEP_NUM_TASKS") || only_inherits_slurm_step()) return std::nullopt;
  auto launch = read_ranks("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (!launch) return launch;
  if (const auto nodes = read_number("SLURM_STEP_NUM_NODES")) {
    launch->hosts = *nodes == 1 ? Hosts::one : Hosts::several;
  }
  if (const auto job = environment_value("SLURM_JOB_ID")) launch->id = concat(*job, ".", step);
  if (launch->hosts != Hosts::one) launch->first_hosts = hosts_of_first_task();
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

Launch read_innermost_launch() {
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
  Launch launch = read_ranks("torchrun or the like", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
                      .value_or(Launch());
  launch.id = text_of(kRunIdVariable);
  if (!launch.id.empty()) launch.variable = kRunIdVariable;
  if (!launch.id.empty() || launch.size == 1) return launch;
  // A wrapper script has copied the rank, and the launcher around it still knows the hosts.
  if (auto outer = read_cluster_launcher(); outer && outer->size == launch.size) {
    outer->rank = launch.rank;
    if (outer->hosts == Hosts::unknown) outer->hosts = launch.hosts;
    return *outer;
  }
  return launch;
}

struct KeptLaunch {
  std::mutex mutex;
  std::optional<Launch> launch;
};

}  // namespace

Launch read_launch() {
  Launch launch = read_innermost_launch();
  if (launch.size == 1) require_no_peers(launch.variable);
  return launch;
}

void keep_launch() {
  KeptLaunch& kept = per_process<KeptLaunch>();
  const std::lock_guard lock(kept.mutex);
  try {
    if (!kept.launch) kept.launch = read_launch();
  } catch (const std::invalid_argument&) {
    // The ranks have met in a way that needs no launcher.
  }
}

Launch original_launch() {
  KeptLaunch& kept = per_process<KeptLaunch>();
  const std::lock_guard lock(kept.mutex);
  return kept.launch ? *kept.launch : read_launch();
}

LocalPlace read_local_place() {
  const Launch launch = read_launch();
  if (launch.size == 1) return {};
  const std::pair<const char*, std::optional<int>> sources[] = {
      {"LOCAL_RANK", read_number("LOCAL_WORLD_SIZE")},
      {"OMPI_COMM_WORLD_LOCAL_RANK", read_number("OMPI_COMM_WORLD_LOCAL_SIZE")},
      {"MPI_LOCALRANKID", read_number("MPI_LOCALNRANKS")},
      {"SLURM_LOCALID", slurm_tasks_here()},
  };
  for (const auto& [name, size] : sources) {
    const auto rank = read_number(name);
    if (!rank || !size) continue;
    if (*rank >= *size) {
      throw std::invalid_argument(
          concat(name, " is ", *rank, ", but this host has ", *size, " ranks"));
    }
    return {*rank, *size, (launch.size - 1) / *size + 1};
  }
  if (launch.hosts == Hosts::one) return {launch.rank, launch.size};
  throw std::invalid_argument(
      "the launcher does not say which ranks share this host: set LOCAL_RANK and LOCAL_WORLD_SIZE, "
      "or pass local_rank and local_size");
}

std::optional<int> read_number(const char* name) {
  const auto text = environment_value(name);
  if (!text) return std::nullopt;
  if (const auto number = whole_number(*text)) return number;
  throw std::invalid_argument(concat(name, " is '", *text, "', which is not a whole number"));
}

}  // namespace closeranks::internal
