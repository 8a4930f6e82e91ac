#include "platform/slurm.hpp"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "platform/ancestry.hpp"
#include "platform/parsing.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kMostSlurmHosts = std::size_t{1} << 17;
constexpr const char* kInteractiveStepId = "4294967290";

std::string slurm_value(const std::string& name) {
  return environment_value(name.c_str()).value_or("");
}

/// Such as "0", "batch", or "0+1" for a component of a heterogeneous step. It comes from the title
/// of the daemon above this process, "slurmstepd: [47.batch]", and is empty if that is hidden.
std::string enclosing_step() {
  for (auto process = Ancestor::of(getppid()); process; process = Ancestor::of(process->parent)) {
    if (process->name != "slurmstepd") continue;
    const std::string title = join(process->arguments(), " ");
    const auto dot = title.find('.', title.find('['));
    return dot == title.npos ? "" : title.substr(dot + 1, title.find(']', dot) - dot - 1);
  }
  return "";
}

/// Only task 0 has the terminal, so the other tasks' shells have ended at once.
bool task_is_interactive_shell() {
  const auto pid = whole_number(slurm_value("SLURM_TASK_PID"));
  const auto task = pid && environment_value("SLURM_PTY_PORT") ? Ancestor::of(*pid) : std::nullopt;
  const std::set<std::string> shells{"bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"};
  if (!task || !shells.contains(task->name)) return false;
  const std::vector<std::string> words = task->arguments();
  return !words.empty() && std::all_of(words.begin() + 1, words.end(),
                                       [](const auto& word) { return word.starts_with('-'); });
}

/// The numbers in "01-03,7", with their leading zeros.
std::vector<std::string> expand_ranges(const std::string& ranges) {
  std::vector<std::string> numbers;
  for (const std::string& range : split_list(ranges + ",")) {
    const auto dash = range.find('-');
    const std::string start = range.substr(0, dash);
    const auto first = whole_number(start);
    const auto last = dash == range.npos ? first : whole_number(range.substr(dash + 1));
    if (!first || !last || *last < *first) return {};
    if (numbers.size() + (*last - *first) >= kMostSlurmHosts) return {};
    for (int offset = 0; offset <= *last - *first; ++offset) {
      const std::string digits = std::to_string(*first + offset);
      numbers.push_back(std::string(start.size() - std::min(start.size(), digits.size()), '0') +
                        digits);
    }
  }
  return numbers;
}

}  // namespace

bool only_inherits_slurm_step() {
  if (slurm_value("SLURM_STEP_ID") == kInteractiveStepId || task_is_interactive_shell())
    return true;
  const std::string step = enclosing_step();
  return step == "batch" || step == "extern" || step == "interactive";
}

std::vector<std::string> hosts_of_first_task() {
  const std::string list = slurm_value("SLURM_STEP_NODELIST");
  if (list.empty()) return {};
  std::vector<std::string> hosts = expand_host_list(list);
  if (hosts.empty()) {
    throw std::invalid_argument(
        concat("SLURM_STEP_NODELIST is '", list, "', which is not a list of hosts"));
  }
  // Slurm sorts the list, also where the tasks are not numbered in its order.
  if (slurm_value("SLURM_DISTRIBUTION") != "arbitrary" && !environment_value("SLURM_HET_SIZE") &&
      enclosing_step().find('+') == std::string::npos) {
    return {hosts.front()};
  }
  const auto own_node = environment_value("SLURMD_NODENAME");
  if (own_node && slurm_value("SLURM_PROCID") == "0") return {*own_node};
  for (const char* name : {"SLURM_JOB_NODELIST_PACK_GROUP_0", "SLURM_JOB_NODELIST_HET_GROUP_0"}) {
    const std::vector<std::string> component = expand_host_list(slurm_value(name));
    const auto found = component.empty() ? hosts.end() : std::ranges::find(hosts, component[0]);
    if (found != hosts.end()) std::iter_swap(hosts.begin(), found);
  }
  return hosts;
}

std::vector<std::string> hosts_of_slurm_job() {
  return expand_host_list(slurm_value("SLURM_JOB_NODELIST"));
}

std::optional<int> slurm_tasks_here() {
  // The counts below are in the order of the sorted hosts, which SLURM_NODEID need not follow.
  if (const auto tasks = environment_value("SLURM_GTIDS")) return std::ssize(split_list(*tasks));
  int node = whole_number(slurm_value("SLURM_NODEID")).value_or(0);
  // A list like "4(x2),3".
  for (const std::string& run : split_list(slurm_value("SLURM_STEP_TASKS_PER_NODE"))) {
    int tasks = 0;
    int nodes = 1;
    std::istringstream numbers(run);
    if (!(numbers >> tasks)) break;
    if (!numbers.eof()) numbers.ignore(2) >> nodes;
    if (node < nodes) return tasks;
    node -= nodes;
  }
  return std::nullopt;
}

std::vector<std::string> expand_host_list(const std::string& list) {
  std::vector<std::string> hosts;
  std::vector<std::string> names{""};  // Of the entry that is being read.
  for (std::size_t at = 0; at <= list.size(); ++at) {
    if (at == list.size() || list[at] == ',') {
      if (names[0].empty()) return {};
      hosts.insert(hosts.end(), names.begin(), names.end());
      names = {""};
    } else if (list[at] == '[') {
      const auto close = list.find(']', at);
      const auto numbers = expand_ranges(list.substr(at + 1, close - at - 1));
      if (close == list.npos || numbers.empty()) return {};
      if (hosts.size() + names.size() * numbers.size() > kMostSlurmHosts) return {};
      for (const std::string& start : std::exchange(names, {})) {
        for (const std::string& number : numbers) names.push_back(start + number);
      }
      at = close;
    } else if (list[at] == ']') {
      return {};
    } else {
      for (std::string& name : names) name += list[at];
    }
  }
  return hosts;
}

}  // namespace closeranks::internal
