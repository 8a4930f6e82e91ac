#include "platform/peer_signs.hpp"

#include <unistd.h>

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "platform/ancestry.hpp"
#include "platform/parsing.hpp"
#include "platform/slurm.hpp"

namespace closeranks::internal {
namespace {

struct PeerSign {
  const char* name;
  int least;  ///< 2 for a size, and 1 for a rank.
};

// Some of these launchers give no size, or none that read_launch() takes.
constexpr auto kPeerSigns = std::to_array<PeerSign>({
    {"OMPI_COMM_WORLD_SIZE", 2},
    {"PMI_SIZE", 2},
    {"MPI_LOCALNRANKS", 2},
    {"PMI_RANK", 1},
    {"PMI_ID", 1},
    {"PMIX_RANK", 1},
    {"PALS_LOCAL_SIZE", 2},
    {"PALS_RANKID", 1},
    {"ALPS_APP_PE", 1},
    {"MV2_COMM_WORLD_SIZE", 2},
    {"SLURM_STEP_NUM_TASKS", 2},
    {"SLURM_PROCID", 1},
});

bool is_slurms(std::string_view name) { return name.starts_with("SLURM_"); }

/// Whether the launcher that set `mark` was started by the one that set `sign`. The nearest process
/// above this one that lacks either variable is the inner launcher, and has only the outer one's.
bool runs_inside(const char* mark, const char* sign) {
  for (auto process = Ancestor::of(getpid()); process; process = Ancestor::of(process->parent)) {
    const bool has_mark = process->began_with(mark);
    const bool has_sign = process->began_with(sign);
    if (has_mark != has_sign) return has_sign;
    if (has_mark) continue;
    // Slurm's daemon starts a step's tasks with variables that it does not have itself.
    if (process->name == "slurmstepd") return is_slurms(mark);
    break;
  }
  // torchrun and `closeranks run` are told how many ranks to start, and seldom start launchers.
  return std::string_view(mark) == kRunIdVariable;
}

}  // namespace

void require_no_peers(const char* variable) {
  // Any shell or pod may have exported WORLD_SIZE, so its place among the ancestors proves nothing.
  const bool by_launcher = variable != nullptr && std::string_view(variable) != "WORLD_SIZE";
  for (const auto& [name, least] : kPeerSigns) {
    const int value = whole_number(environment_value(name).value_or("")).value_or(0);
    if (value < least || (is_slurms(name) && only_inherits_slurm_step())) continue;
    if (by_launcher && runs_inside(variable, name)) continue;
    const std::string shown = concat(name, " is ", value, ", so this process is one of several");
    if (variable == nullptr) {
      throw std::invalid_argument(
          concat(shown,
                 ", but its launcher does not give both its rank and their number: set RANK and "
                 "WORLD_SIZE from that launcher's variables"));
    }
    throw std::invalid_argument(
        concat("two launchers conflict: ", shown, ", but the launch that set ", variable,
               " has one rank. Unset the variables that were inherited, or start the process with "
               "`closeranks run -n 1 --nnodes 1` if it is to work alone"));
  }
}

}  // namespace closeranks::internal
