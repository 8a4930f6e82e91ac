#pragma once

#include <deque>
#include <vector>

#include "epoch.hpp"
#include "membership/commit_state.hpp"
#include "membership/membership_protocol.hpp"
#include "stage.hpp"

namespace closeranks::internal::simulation {

struct Group {
  std::uint64_t number;
  const GroupPlan& plan;
  std::deque<Epoch> epochs;
  std::vector<bool> excluded;  ///< By process: whether any rank has asked to go on without it.
};

/// One process's program in one group, and its use of the membership protocol: it runs collectives,
/// shrinks after each fault, and runs more.
class Rank {
 public:
  Rank(Stage& stage, Group& group, MembershipProtocol& protocol, int process);

  /// Does all that is due, and sets the process's alarm for the rest.
  void step(TimePoint clock);
  void hear(GroupId group, const RecoveryState& recovery);
  /// The detector may have something new to say.
  void alert() { alerted_ = true; }

  /// Takes effect when it next seals.
  void abstain() { abstaining_ = true; }
  void close();

  const Group& group() const { return group_; }
  /// Null once it has closed or been evicted.
  const Epoch* epoch() const { return phase_ == Phase::out ? nullptr : epoch_; }
  /// Call it once the run has settled.
  void check_fate() const;

 private:
  enum class Phase : std::uint8_t {
    connecting,
    computing,
    entered,
    saw_all_published,  ///< On one host, where the flag stands in for the votes.
    prepared,
    stopped,
    shrinking,
    out,
  };

  GroupId id() const { return {group_.number, epoch_number_}; }
  bool due(Time time);
  Time soon();
  void move_to(Phase phase, Time not_before);

  void open(TimePoint clock);
  void connect();
  bool lost_a_member() const;
  bool notices_fault();
  bool run_call();
  void prepare();
  void commit();
  void seal();
  void take_decision();
  void ask_to_shrink();
  void go_on(TimePoint clock);
  void leave_evicted();

  Stage& stage_;
  Group& group_;
  MembershipProtocol& protocol_;
  int process_;
  bool alerted_ = false;
  bool abstaining_ = false;
  bool evicted_ = false;

  Phase phase_ = Phase::connecting;
  Time not_before_ = 0;
  Time deadline_ = kForever;
  Time seal_at_ = kForever;

  std::uint64_t epoch_number_ = 0;
  Epoch* epoch_ = nullptr;
  int rank_ = 0;
  std::uint64_t committed_ = 0;
  CommitState commit_state_;
  RecoveryState recovery_;
  bool took_decision_ = false;
};

}  // namespace closeranks::internal::simulation
