#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "membership/agreement_message.hpp"
#include "membership/failure_detector.hpp"

namespace closeranks::internal {

/// Who takes part in a communicator's agreements in one epoch. The lists are by rank.
struct Participants {
  int size() const { return static_cast<int>(processes.size()); }

  std::vector<ProcessId> processes;
  std::vector<int> ids;  ///< The lowest breaks a tie.
  int rank;
};

/// One rank's part in agreeing on one Outcome; docs/protocol.md says why it is safe.
///
/// Its *view* holds the ranks that are still in, and only shrinks. The lowest of them is the
/// coordinator. The coordinator proposes once per view, if that view is a quorum, and an outcome is
/// decided once the whole view has accepted it.
class Agreement {
 public:
  struct Addressed {
    int rank;
    AgreementMessage message;
  };

  /// Ranks that are not among the `voters` count as departed.
  Agreement(const Participants& participants, FailureDetector& detector,
            const std::vector<int>& voters);

  /// A report may be replaced by one that is ready, or leaving, or excludes more.
  void report(Report report);
  /// `message` must fit the participants.
  void receive(int sender, const AgreementMessage& message, TimePoint now);
  /// Acts on the messages and the detector's findings. Returns the latest time for the next call.
  TimePoint advance(TimePoint now);
  std::vector<Addressed> take_messages() { return std::exchange(outbox_, {}); }

  const std::optional<Outcome>& decided() const { return decided_; }
  /// Whether the agreement has ended for this rank. With no outcome, the rank's side had no quorum.
  bool over() const { return decided_ || defeated_; }
  /// The ranks that were not ready when the coordinator last said so.
  const std::vector<int>& awaited() const { return awaited_; }

 private:
  struct Voter {
    TimePoint lease_ends;  ///< While the voter is suspected and has not acknowledged that.
    bool witnessed = false;
    bool suspects_us = false;
    // For the coordinator.
    std::optional<AgreementMessage> status;
    int status_view = 0;  ///< A view is known by its size, since one rank's views are nested.
    int accepted_view = 0;
  };

  int coordinator() const;
  bool in(int rank) const { return view_[rank] == MemberStatus::in; }
  void demote(int rank, MemberStatus member_status);
  void consult_detector();
  void decide(const Outcome& outcome, bool tell_all);

  AgreementMessage status(TimePoint now) const;
  TimePoint coordinate(TimePoint now);
  std::vector<int> find_unready() const;
  std::vector<bool> find_excluded() const;
  template <class Test>
  bool whole_view(Test&& test) const;
  bool is_quorum() const;
  Outcome choose() const;

  void send(int rank, AgreementMessage message) { outbox_.push_back({rank, std::move(message)}); }
  void send_to_view(const AgreementMessage& message);

  const Participants& participants_;
  FailureDetector& detector_;
  const int rank_;
  std::vector<MemberStatus> view_;
  int view_size_;
  std::vector<Voter> voters_;
  Report report_;
  std::optional<Outcome> accepted_;
  std::optional<Outcome> decided_;
  bool defeated_ = false;
  std::vector<int> awaited_;
  std::vector<Addressed> outbox_;

  bool status_due_ = true;
  bool said_may_vote_ = false;
  int polled_view_ = 0;
  int proposed_view_ = 0;
  TimePoint next_poll_;
};

}  // namespace closeranks::internal
