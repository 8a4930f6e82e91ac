#include "lifecycle/job_log.hpp"

#include <algorithm>
#include <set>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "runtime/recording/wording.hpp"

namespace closeranks::internal {
namespace {

std::string describe_links(const Group& group, const Settings& settings) {
  std::set<std::string> links;
  for (const auto& link : group.links) {
    if (link) links.insert(link->description());
  }
  links.erase("");
  if (links.empty()) return "";
  const InterfaceChoice& choice = settings.interface;
  return concat("; links so far: ", join(links), " (",
                settings.fabric != Fabric::automatic ? "CLOSERANKS_TRANSPORT chose the transport"
                                                     : "TCP is the default",
                "; each address answered first, among those of ",
                choice.text.empty() ? "all interfaces, with the rendezvous's network tried first"
                                    : concat(choice.variable, "=", choice.text),
                ")");
}

std::string members_only_in(const Group& group, const Group& other, const char* label) {
  std::vector<int> ids = group.members;
  std::erase_if(ids, [&](int id) { return std::ranges::count(other.members, id) != 0; });
  return ids.empty() ? "" : concat("; ", spell_ranks(ids), " ", label);
}

}  // namespace

void log_start(const CommunicatorImpl& impl) {
  const Group& group = impl.group();
  if (!logging(LogLevel::info) || !group.is_root || impl.machines().local_rank() != 0) return;
  if (group.rank == 0) {
    log_line(LogLevel::info, "version ", CLOSERANKS_VERSION, "; ranks: ", group.size(),
             "; hosts: ", impl.machines().hosts(), "; ", group.elastic ? "" : "not ", "elastic");
  }
  const Settings settings = read_settings();
  log_line(LogLevel::info, "this host has ", spell_ranks(impl.machines().host_ranks()),
           settings.shared_memory ? ", on shared memory" : ", without shared memory",
           describe_links(group, settings));
  log_line(LogLevel::info, "kernels: ", name_of(impl.isa()),
           settings.isa ? " (CLOSERANKS_ISA)" : " (the fastest that this CPU runs)",
           "; threads for a large call: ", CommunicatorImpl::sizing_for(group).threads,
           settings.threads ? " (CLOSERANKS_THREADS)" : " (by this rank's share of the cores)");
}

void log_new_epoch(const Group& group, CommunicatorImpl* predecessor, const char* during) {
  if (!logging(LogLevel::info) || !group.is_root || group.rank != 0 || predecessor == nullptr)
    return;
  const Group* before = &predecessor->group();
  const ErrorState& error_state = predecessor->error_state();
  log_line(LogLevel::info, "epoch ", group.id.epoch, ", after ", during, ", has ",
           spell_ranks(group.members), members_only_in(*before, group, "left"),
           members_only_in(group, *before, "joined"),
           error_state.broken() ? concat(" (", error_state.fault().message, ")") : "");
}

}  // namespace closeranks::internal
