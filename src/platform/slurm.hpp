#pragma once

#include <optional>
#include <string>
#include <vector>

// What Slurm's variables and processes say, beyond a rank and a size.
namespace closeranks::internal {

/// Whether this process has a step's variables, but is none of the step's tasks. So it is in
/// salloc's shell, in the shell of `srun --pty`, and in a batch script that a task has submitted.
bool only_inherits_slurm_step();

/// The hosts on which the step's task 0 may be, likeliest first. Empty if the step lists none.
/// Throws std::invalid_argument for a malformed list.
std::vector<std::string> hosts_of_first_task();

/// All hosts of the allocation. Empty outside one.
std::vector<std::string> hosts_of_slurm_job();

/// How many of the step's tasks this host has.
std::optional<int> slurm_tasks_here();

/// The names in a list such as "node[01-03,7],gpu[1-2]x[3-4]". Empty if the list is malformed, or
/// longer than any cluster's.
std::vector<std::string> expand_host_list(const std::string& list);

}  // namespace closeranks::internal
