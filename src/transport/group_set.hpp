#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <utility>

#include "transport/group_id.hpp"

namespace closeranks::internal {

/// A set of groups that only grows. It stores runs, so that the epochs of a communicator take one
/// entry, and so do the consecutively numbered communicators that split() makes.
class GroupSet {
 public:
  bool contains(GroupId group) const {
    const Position position = position_of(group);
    auto run = runs_.upper_bound(position);
    return run != runs_.begin() && (--run)->first.first == position.first &&
           position.second <= run->second;
  }

  void insert(GroupId group) {
    if (contains(group)) return;
    const auto [series, number] = position_of(group);
    auto run = runs_.emplace(Position{series, number}, number).first;
    if (run != runs_.begin() && join_next(std::prev(run)))
      run = std::prev(runs_.upper_bound({series, number}));
    join_next(run);
  }

  std::size_t runs() const { return runs_.size(); }

 private:
  /// A series, and a number in it.
  using Position = std::pair<std::pair<bool, std::uint64_t>, std::uint64_t>;
  using Runs = std::map<Position, std::uint64_t>;

  static Position position_of(GroupId group) {
    if (group.epoch == 0) return {{false, 0}, group.communicator};
    return {{true, group.communicator}, group.epoch};
  }

  bool join_next(Runs::iterator run) {
    const auto next = std::next(run);
    if (next == runs_.end() || next->first != Position{run->first.first, run->second + 1})
      return false;
    run->second = next->second;
    runs_.erase(next);
    return true;
  }

  Runs runs_;  ///< From the first position of each to its last number.
};

}  // namespace closeranks::internal
