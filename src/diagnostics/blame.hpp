#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "base/time.hpp"
#include "transport/group_id.hpp"

namespace closeranks::internal {

/// Adds up who kept the others waiting, from the events of all processes in the order of time.
///
/// A process *holds others up* while it is outside any call, and another has begun a collective
/// that it has not, or is blocked in a send to it or a recv from it. So one that is late only
/// because it waits for a third is not blamed. Processes are numbered from 0.
class Blame {
 public:
  struct Account {
    Clock::duration held_up{};
    Clock::duration blocked{};  ///< In a call, or in a wait for one.
    std::uint64_t collectives = 0;
    std::uint64_t came_last = 0;
  };

  /// It is told of each stretch for which a process held others up.
  using Observer = std::function<void(int process, TimePoint start, TimePoint end)>;

  explicit Blame(Observer observer) : observer_(std::move(observer)) {}

  void set_time(TimePoint now) { now_ = std::max(now_, now); }

  void join(int process, GroupId group, int rank, std::vector<int> members);
  void leave(int process, GroupId group);
  void end(int process);
  void enter(int process, GroupId group, std::uint64_t collective);
  /// Nobody waits for its collectives any more.
  void break_group(GroupId group);
  /// `change` is 1 or -1 in both.
  void block(int process, int change) { adjust(process, 0, change); }
  void want(int process, int change) { adjust(process, change, 0); }

  /// The process that has a rank in a group, or -1 if it is not traced.
  int process_of(GroupId group, int rank) const;
  /// Empty if the group is unknown.
  const std::vector<int>& members_of(GroupId group) const;
  Account account_of(int process) { return state_of(process).account; }

 private:
  struct State {
    Account account;
    int wanted = 0;
    int blocked = 0;
    bool ended = false;
    TimePoint since;  ///< Of being blocked, or of holding others up.

    bool holds_up() const { return wanted > 0 && blocked == 0 && !ended; }
  };

  struct Place {
    int rank;
    std::uint64_t entered = 0;
    bool wanted = false;
  };

  struct Group {
    std::vector<int> members;
    std::map<int, Place> places;  ///< By process.
    std::uint64_t front = 0;      ///< The latest collective that any has begun.
    bool broken = false;
  };

  State& state_of(int process);
  void adjust(int process, int wanted, int blocked, bool ends = false);
  void review(Group& group);

  Observer observer_;
  TimePoint now_;
  std::vector<State> states_;
  std::map<GroupId, Group> groups_;
};

}  // namespace closeranks::internal
