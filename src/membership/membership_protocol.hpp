#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "membership/agreement.hpp"
#include "membership/control_message.hpp"
#include "membership/failure_detector.hpp"
#include "transport/group_set.hpp"

namespace closeranks::internal {

/// How far the recovery of one communicator has come, as one rank sees it.
struct RecoveryState {
  bool operator==(const RecoveryState&) const = default;

  /// The commit decision is being sought: the rank must stop its collectives, and then call seal().
  bool agreement_started = false;
  std::string cause;
  std::optional<Outcome> decision;
  std::optional<Outcome> successor;  ///< The members of the next epoch.
  bool evicted = false;              ///< If so, neither outcome applies to this rank.
  std::vector<int> awaited;          ///< The ranks that have yet to ask for the next epoch.
};

/// One process's failure detection and agreements, for all its communicators. It has no thread,
/// socket or clock. Its owner passes messages between protocols, in order and without loss for as
/// long as any get through, and calls advance() after each batch of other calls.
class MembershipProtocol {
 public:
  struct Outgoing {
    ProcessId to;
    Bytes message;
  };

  explicit MembershipProtocol(Clock::duration heartbeat_limit) : detector_(heartbeat_limit) {}

  FailureDetector& detector() { return detector_; }

  /// Messages that came for the group before it opened are kept.
  void open(GroupId group, Participants participants, bool elastic);
  /// The rank still sees an agreement through if it has begun. Unless the group's next epoch has
  /// been opened, the rank has departed from that too. The group need not be open.
  void close(GroupId group);

  void start_agreement(GroupId group, std::string cause);
  /// With no count, the rank abstains, since it could not honour every commit decision.
  void seal(GroupId group, std::optional<std::uint64_t> prepared);
  /// Asks for the next epoch, without the `excluded` ranks. It may be called again with more.
  void ask_to_shrink(GroupId group, const std::vector<int>& excluded);

  /// Whether no group is open, and no agreement is running.
  bool idle() const { return groups_.empty(); }
  bool has_closed(GroupId group) const {
    return departed_.contains(group) || tombstones_.contains(group);
  }
  std::size_t tombstones() const { return tombstones_.size(); }
  /// Drops what is known of a process that has ended, unless an open group has it.
  void forget(ProcessId process);

  /// Throws closeranks::Error for malformed bytes. `now` must have been read after they came.
  void receive(ProcessId sender, ByteSpan bytes, TimePoint now);

  struct Progress {
    std::vector<Outgoing> outgoing;
    std::vector<std::pair<GroupId, RecoveryState>> news;
    std::vector<ProcessId> overdue;
    std::vector<ProcessId> silence_changed;
    std::vector<ProcessId> unneeded;  ///< No group that is open here has them any more.
    TimePoint next;
    bool has_agreement_messages = false;  ///< Among the outgoing ones.
  };
  Progress advance(TimePoint now);

 private:
  struct Received {
    ProcessId sender;
    ControlMessage message;
  };

  struct GroupRecord {
    Participants participants;
    bool elastic;
    bool closed = false;
    std::array<Report, 2> reports;  ///< These two are by Round.
    std::array<std::optional<Agreement>, 2> rounds;
    RecoveryState told;
    RecoveryState recovery;
  };

  /// What a straggler is told of a group that has closed here, by Round.
  using FinalAnswers = std::array<AgreementMessage, 2>;

  /// Kept until each of the other members has closed the group too, or is unreachable.
  struct Tombstone {
    FinalAnswers answers;
    std::vector<ProcessId> stragglers;
  };

  GroupRecord* find(GroupId group);
  TimePoint advance(GroupId group, GroupRecord& record, TimePoint now);
  TimePoint advance(GroupId group, GroupRecord& record, Round round, TimePoint now);
  bool begin(GroupRecord& record, Round round, TimePoint now);
  void add_tombstone(GroupId group, const FinalAnswers& answers,
                     const Participants& participants = {});
  void take_closing(ProcessId sender, const ControlMessage& message);
  void drop_spent_tombstones();
  void answer_straggler(const FinalAnswers& answers, const Received& received);
  void release(const Participants& participants);

  FailureDetector detector_;
  std::map<GroupId, GroupRecord> groups_;
  std::set<GroupId> active_;  ///< The records that may have something to do.
  std::map<GroupId, std::vector<Received>> unread_;
  std::map<GroupId, Tombstone> tombstones_;
  std::map<GroupId, std::set<ProcessId>> closed_by_;  ///< For groups that have yet to close here.
  GroupSet departed_;  ///< The closed groups that need no tombstone, which are most.
  std::map<ProcessId, int> groups_with_;
  Progress progress_;
};

}  // namespace closeranks::internal
