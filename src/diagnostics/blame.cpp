#include "diagnostics/blame.hpp"

#include <algorithm>
#include <utility>

namespace closeranks::internal {

Blame::State& Blame::state_of(int process) {
  if (process >= std::ssize(states_)) states_.resize(process + 1);
  return states_[process];
}

void Blame::adjust(int process, int wanted, int blocked, bool ends) {
  State& state = state_of(process);
  const State before = state;
  state.wanted += wanted;
  state.blocked += blocked;
  state.ended |= ends;
  if (state.holds_up() == before.holds_up() && (state.blocked > 0) == (before.blocked > 0)) return;
  state.since = now_;
  if (before.blocked > 0) state.account.blocked += now_ - before.since;
  if (!before.holds_up()) return;
  state.account.held_up += now_ - before.since;
  observer_(process, before.since, now_);
}

void Blame::review(Group& group) {
  for (auto& [process, place] : group.places) {
    const bool wanted = !group.broken && place.entered < group.front;
    if (std::exchange(place.wanted, wanted) != wanted) want(process, wanted ? 1 : -1);
  }
}

void Blame::join(int process, GroupId group, int rank, std::vector<int> members) {
  Group& joined = groups_[group];
  joined.members = std::move(members);
  joined.places.emplace(process, Place{rank});
  review(joined);
}

void Blame::leave(int process, GroupId group) {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return;
  const auto place = found->second.places.extract(process);
  if (place && place.mapped().wanted) want(process, -1);
  if (found->second.places.empty()) groups_.erase(found);
}

void Blame::end(int process) {
  adjust(process, 0, 0, true);
  for (auto next = groups_.begin(); next != groups_.end();) leave(process, (next++)->first);
}

void Blame::enter(int process, GroupId group, std::uint64_t collective) {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return;
  Group& entered = found->second;
  const auto place = entered.places.find(process);
  if (place == entered.places.end() || collective <= place->second.entered) return;
  place->second.entered = collective;
  Account& account = state_of(process).account;
  ++account.collectives;
  const auto has_come = [&](const auto& other) { return other.second.entered >= collective; };
  if (place->second.wanted && std::ranges::all_of(entered.places, has_come)) ++account.came_last;
  entered.front = std::max(entered.front, collective);
  review(entered);
}

void Blame::break_group(GroupId group) {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return;
  found->second.broken = true;
  review(found->second);
}

int Blame::process_of(GroupId group, int rank) const {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return -1;
  for (const auto& [process, place] : found->second.places) {
    if (place.rank == rank) return process;
  }
  return -1;
}

const std::vector<int>& Blame::members_of(GroupId group) const {
  static const std::vector<int> kNobody;
  const auto found = groups_.find(group);
  return found == groups_.end() ? kNobody : found->second.members;
}

}  // namespace closeranks::internal
