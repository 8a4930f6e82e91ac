#include "control/group.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/text.hpp"

namespace closeranks::internal {

int Group::rank_of(int member) const {
  const auto found = std::ranges::find(members, member);
  if (found == members.end()) {
    throw std::invalid_argument(concat(member, " is not among the members: ", join(members)));
  }
  return static_cast<int>(found - members.begin());
}

std::vector<std::uint64_t> Group::processes() const {
  std::vector<std::uint64_t> all;
  all.reserve(liveness.size());
  for (const auto& peer_liveness : liveness) all.push_back(peer_liveness->process);
  return all;
}

std::vector<int> Group::ids_of(std::vector<int> ranks) const {
  for (int& each : ranks) each = members[each];
  return ranks;
}

Group Group::part(GroupId part_id, const std::vector<int>& ranks) const {
  const auto pick = [&](const auto& whole) {
    std::decay_t<decltype(whole)> picked;
    picked.reserve(ranks.size());
    for (const int each : ranks) picked.push_back(whole[each]);
    return picked;
  };
  return {.id = part_id,
          .rank = static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin()),
          .members = pick(members),
          .elastic = elastic,
          .origins = pick(origins),
          .width = width,
          .next_id = next_id,
          .machines = pick(machines),
          .hosts = pick(hosts),
          .peers = pick(peers),
          .links = pick(links),
          .liveness = pick(liveness),
          .tree = tree};
}

void Group::start_afresh() {
  width = size();
  next_id = 0;
  origins.resize(width);
  std::iota(origins.begin(), origins.end(), 0);
}

}  // namespace closeranks::internal
