#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "epoch.hpp"
#include "membership/commit_state.hpp"
#include "membership/group_table.hpp"
#include "stage.hpp"
#include "transport.hpp"

namespace closeranks::internal::simulation {

/// What starts a message, apart from the membership protocol's, that admits a newcomer to an epoch.
inline constexpr std::byte kGrant{0xff};

struct Group {
  /// Some process holds that these follow epoch `before`.
  void record_successor(Stage& stage, std::uint64_t before, const std::vector<int>& processes);

  std::uint64_t number;
  const GroupPlan& plan;
  std::deque<Epoch> epochs;
  std::vector<bool> excluded;  ///< By process: whether any rank has asked to go on without it.
  std::optional<std::uint64_t> grown_epoch;
};

/// The parts of a process that its ranks use.
struct Control {
  MembershipProtocol& protocol;
  GroupTable& table;
  Transport& transport;
};

/// One process's program in one group, and its use of the membership protocol: it runs collectives,
/// shrinks after each fault, grows, and runs more.
class Rank {
 public:
  Rank(Stage& stage, Group& group, const Control& control, int process);

  /// Does all that is due, and sets the process's alarm for the rest.
  void step(TimePoint clock);
  void take_grant(std::uint64_t epoch_number);
  /// Whether it has closed or been evicted.
  bool out() const { return phase_ == Phase::out; }
  /// The detector may have something new to say.
  void alert() { alerted_ = true; }

  /// Takes effect when it next seals.
  void abstain() { abstaining_ = true; }
  void close();

  const Group& group() const { return group_; }
  /// Null if it is out, or has yet to be admitted.
  const Epoch* epoch() const { return phase_ == Phase::out ? nullptr : epoch_; }
  /// Call it once the run has settled.
  void check_fate() const;

 private:
  enum class Phase : std::uint8_t {
    joining,
    connecting,
    computing,
    entered,
    saw_all_published,  ///< On one host, where the flag stands in for the votes.
    prepared,
    stopped,
    shrinking,
    out,
  };

  /// The rank's communicator in one epoch.
  struct Communicator final : GroupTable::Client {
    void take_news(const RecoveryState& news) override { recovery = news; }
    std::optional<std::uint64_t> try_seal() override { return sealed_count; }

    RecoveryState recovery;
    std::optional<std::uint64_t> sealed_count;
  };

  const RecoveryState& recovery() const { return communicator_->recovery; }
  GroupId id() const { return {group_.number, epoch_number_}; }
  bool due(Time time);
  Time soon();
  void move_to(Phase phase, Time not_before);

  void open();
  void connect();
  bool lost_a_member() const;
  bool notices_fault();
  bool run_call();
  void prepare();
  void commit();
  bool grows_in(std::uint64_t call) const;
  bool probe_newcomer();
  void grow();
  void seal();
  void take_decision();
  void ask_to_shrink();
  void go_on();
  void leave_evicted();

  Stage& stage_;
  Group& group_;
  MembershipProtocol& protocol_;
  GroupTable& table_;
  Transport& transport_;
  int process_;
  TimePoint clock_;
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
  std::shared_ptr<Communicator> communicator_;
  bool saw_successor_ = false;
  Time probe_until_ = kForever;
  bool took_decision_ = false;
};

}  // namespace closeranks::internal::simulation
