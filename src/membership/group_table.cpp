#include "membership/group_table.hpp"

namespace closeranks::internal {

GroupTable::Entry& GroupTable::add(GroupId group, const Participants& participants, bool elastic) {
  const auto [entry, added] = groups_.try_emplace(group, Entry{participants, elastic});
  if (added) protocol_.open(group, participants, elastic);
  return entry->second;
}

void GroupTable::open(GroupId group, const Participants& participants, bool elastic,
                      const std::weak_ptr<Client>& client) {
  Entry& entry = add(group, participants, elastic);
  entry.client = client;
  if (const auto living = client.lock()) living->take_news(entry.recovery);
}

std::vector<GroupId> GroupTable::close(GroupId group) {
  std::vector<GroupId> closed{group};
  if (groups_.contains(group.next()) && !client_of(group.next())) closed.push_back(group.next());
  for (const GroupId each : closed) {
    protocol_.close(each);
    groups_.erase(each);
    to_seal_.erase(each);
  }
  return closed;
}

std::optional<std::shared_ptr<GroupTable::Client>> GroupTable::client_of(GroupId group) const {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return std::nullopt;
  const std::optional<std::weak_ptr<Client>>& client = found->second.client;
  return client ? std::optional(client->lock()) : std::nullopt;
}

void GroupTable::take_news(GroupId group, const RecoveryState& recovery) {
  Entry& entry = groups_.at(group);
  if (recovery.agreement_started && !entry.recovery.agreement_started) to_seal_.insert(group);
  entry.recovery = recovery;
  if (recovery.successor && !recovery.evicted) {
    const Participants& before = entry.participants;
    Participants next{};
    for (const int rank : recovery.successor->members) {
      if (rank == before.rank) next.rank = next.size();
      next.processes.push_back(before.processes[rank]);
      next.ids.push_back(before.ids[rank]);
    }
    add(group.next(), next, entry.elastic);
  }
  if (const auto client = client_of(group).value_or(nullptr)) client->take_news(recovery);
}

void GroupTable::seal_all() {
  std::erase_if(to_seal_, [this](GroupId group) {
    const auto client = client_of(group);
    // A client that has gone is about to close the group.
    if (client && !*client) return true;
    const std::optional<std::uint64_t> prepared = client ? (*client)->try_seal() : 0;
    if (prepared) protocol_.seal(group, prepared);
    return prepared.has_value();
  });
}

}  // namespace closeranks::internal
