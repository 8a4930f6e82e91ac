#include "membership/agreement.hpp"

#include <algorithm>
#include <limits>

namespace closeranks::internal {
namespace {

// Announcing each rank that becomes ready would take a quadratic number of messages.
constexpr std::chrono::milliseconds kBetweenPolls{20};

}  // namespace

Agreement::Agreement(const Participants& participants, FailureDetector& detector,
                     const std::vector<int>& voters)
    : participants_(participants),
      detector_(detector),
      rank_(participants.rank),
      view_(participants.size(), MemberStatus::departed),
      view_size_(static_cast<int>(voters.size())),
      voters_(participants.size()) {
  for (const int rank : voters) view_[rank] = MemberStatus::in;
}

void Agreement::report(Report report) {
  status_due_ |= report != report_;
  report_ = std::move(report);
}

int Agreement::coordinator() const {
  return static_cast<int>(std::ranges::find(view_, MemberStatus::in) - view_.begin());
}

void Agreement::demote(int rank, MemberStatus member_status) {
  if (rank == rank_ || member_status <= view_[rank]) return;
  const ProcessId process = participants_.processes[rank];
  Voter& voter = voters_[rank];
  voter.lease_ends = {};
  if (in(rank)) {
    --view_size_;
    voter.witnessed = member_status == MemberStatus::dead && detector_.witnessed(process);
  }
  if (member_status == MemberStatus::suspected) {
    // A later lease reaches the suspect after this message, so the lease does not count in this
    // agreement.
    send(rank, {AgreementMessage::Kind::suspect});
    voter.lease_ends = detector_.granted_until(process);
  }
  view_[rank] = member_status;
  status_due_ = true;
}

void Agreement::consult_detector() {
  for (int rank = 0; rank < participants_.size(); ++rank) {
    const ProcessId process = participants_.processes[rank];
    if (detector_.dead(process)) {
      demote(rank, MemberStatus::dead);
    } else if (detector_.silent(process)) {
      demote(rank, MemberStatus::suspected);
    }
    // A rank sends `suspect` before it votes against us, so its last messages do as well as a
    // lease.
    if (detector_.heard_to_the_end(process) && !voters_[rank].suspects_us) {
      status_due_ |= !std::exchange(voters_[rank].witnessed, true);
    }
  }
}

void Agreement::receive(int sender, const AgreementMessage& message, TimePoint now) {
  using Kind = AgreementMessage::Kind;
  if (over()) {
    if (message.has_view()) send(sender, {decided_ ? Kind::decide : Kind::suspect, {}, decided_});
    return;
  }
  if (message.kind == Kind::decide) {
    // A later coordinator that has polled us already would wait for our vote for ever.
    if (coordinator() != rank_ && coordinator() != sender) send(coordinator(), message);
    return decide(message.outcome.value(), coordinator() == rank_);
  }
  if (message.kind == Kind::departed) return demote(sender, MemberStatus::departed);
  if (message.kind == Kind::suspect) {
    // The sender will never claim to have witnessed our death, so its lease no longer binds us.
    demote(sender, MemberStatus::suspected);
    voters_[sender].lease_ends = {};
    voters_[sender].suspects_us = true;
    return;
  }
  if (!in(sender)) return;
  if (message.kind == Kind::defeat) {
    defeated_ = true;
    return;
  }

  for (int rank = 0; rank < participants_.size(); ++rank) {
    if (message.view[rank] != MemberStatus::dead || rank == rank_) continue;
    detector_.learn_of_death(participants_.processes[rank], now);
  }
  for (int rank = 0; rank < participants_.size(); ++rank) demote(rank, message.view[rank]);
  const auto their_view = static_cast<int>(std::ranges::count(message.view, MemberStatus::in));
  if (message.kind == Kind::status) {
    voters_[sender].status = message;
    voters_[sender].status_view = their_view;
  } else if (message.kind == Kind::poll) {
    awaited_ = message.ranks;
  } else if (message.kind == Kind::accept) {
    voters_[sender].accepted_view = their_view;
  } else if (their_view == view_size_) {
    accepted_ = message.outcome;
    send(sender, {Kind::accept, view_});
  }
}

void Agreement::decide(const Outcome& outcome, bool tell_all) {
  decided_ = outcome;
  for (int rank = 0; tell_all && rank < participants_.size(); ++rank) {
    if (rank != rank_ && view_[rank] <= MemberStatus::suspected) {
      send(rank, {AgreementMessage::Kind::decide, {}, decided_});
    }
  }
}

AgreementMessage Agreement::status(TimePoint now) const {
  AgreementMessage message{AgreementMessage::Kind::status, view_, accepted_, {}, report_, true};
  for (int rank = 0; rank < participants_.size(); ++rank) {
    if (voters_[rank].witnessed) message.ranks.push_back(rank);
    if (now < voters_[rank].lease_ends) message.may_vote = false;
  }
  return message;
}

TimePoint Agreement::advance(TimePoint now) {
  if (over()) return kNever;
  consult_detector();
  AgreementMessage mine = status(now);
  TimePoint next = kNever;
  if (!mine.may_vote) next = std::ranges::max(voters_, {}, &Voter::lease_ends).lease_ends;
  status_due_ |= std::exchange(said_may_vote_, mine.may_vote) != mine.may_vote;
  if (coordinator() != rank_) {
    if (std::exchange(status_due_, false)) send(coordinator(), std::move(mine));
    return next;
  }
  voters_[rank_].status = std::move(mine);
  voters_[rank_].status_view = view_size_;
  return std::min(next, coordinate(now));
}

template <class Test>
bool Agreement::whole_view(Test&& test) const {
  for (int rank = 0; rank < participants_.size(); ++rank) {
    if (in(rank) && !test(voters_[rank])) return false;
  }
  return true;
}

TimePoint Agreement::coordinate(TimePoint now) {
  TimePoint next = kNever;
  std::vector<int> unready = find_unready();
  const bool all_ready = unready.empty();
  if (polled_view_ != view_size_ || (!all_ready && unready != awaited_ && now >= next_poll_)) {
    polled_view_ = view_size_;
    next_poll_ = now + kBetweenPolls;
    awaited_ = std::move(unready);
    send_to_view({AgreementMessage::Kind::poll, view_, {}, awaited_});
  } else if (!all_ready && unready != awaited_) {
    next = next_poll_;
  }

  if (proposed_view_ != view_size_) {
    if (!whole_view([this](const Voter& voter) { return voter.status_view == view_size_; })) {
      return next;
    }
    if (!is_quorum()) {
      defeated_ = true;
      send_to_view({AgreementMessage::Kind::defeat});
      return kNever;
    }
    if (!all_ready || !whole_view([](const Voter& voter) { return voter.status->may_vote; })) {
      return next;
    }
    accepted_ = choose();
    proposed_view_ = voters_[rank_].accepted_view = view_size_;
    send_to_view({AgreementMessage::Kind::propose, view_, accepted_});
  }
  if (whole_view([this](const Voter& voter) { return voter.accepted_view == view_size_; })) {
    decide(accepted_.value(), true);
  }
  return kNever;
}

std::vector<bool> Agreement::find_excluded() const {
  std::vector<bool> excluded(participants_.size());
  for (int rank = 0; rank < participants_.size(); ++rank) {
    const std::optional<AgreementMessage>& status = voters_[rank].status;
    if (!in(rank) || !status) continue;
    for (const int other : status->report.excluded) excluded[other] = true;
    if (status->report.leaving) excluded[rank] = true;
  }
  return excluded;
}

std::vector<int> Agreement::find_unready() const {
  const std::vector<bool> excluded = find_excluded();
  std::vector<int> unready;
  for (int rank = 0; rank < participants_.size(); ++rank) {
    const std::optional<AgreementMessage>& status = voters_[rank].status;
    if (in(rank) && !excluded[rank] && !(status && status->report.ready)) unready.push_back(rank);
  }
  return unready;
}

// A rank counts against this side unless it is known not to have voted for another.
bool Agreement::is_quorum() const {
  std::vector<bool> witnessed(participants_.size());
  whole_view([&](const Voter& voter) {
    for (const int rank : voter.status->ranks) witnessed[rank] = true;
    return true;
  });
  int against = 0;
  int senior = rank_;
  for (int rank = 0; rank < participants_.size(); ++rank) {
    if (!in(rank) && (witnessed[rank] || view_[rank] == MemberStatus::departed)) continue;
    against += in(rank) ? 0 : 1;
    if (participants_.ids[rank] < participants_.ids[senior]) senior = rank;
  }
  return view_size_ > against || (view_size_ == against && in(senior));
}

Outcome Agreement::choose() const {
  // If an earlier view decided, all its ranks had accepted, and this view is a subset of them.
  if (accepted_ &&
      whole_view([this](const Voter& voter) { return voter.status->outcome == accepted_; })) {
    return *accepted_;
  }
  const std::vector<bool> excluded = find_excluded();
  Outcome outcome{{}, std::numeric_limits<std::uint64_t>::max()};
  for (int rank = 0; rank < participants_.size(); ++rank) {
    const std::optional<AgreementMessage>& status = voters_[rank].status;
    if (!in(rank) || excluded[rank] || !status) continue;
    outcome.members.push_back(rank);
    outcome.committed = std::min(outcome.committed, status->report.prepared);
  }
  return outcome;
}

void Agreement::send_to_view(const AgreementMessage& message) {
  for (int rank = 0; rank < participants_.size(); ++rank) {
    if (rank != rank_ && in(rank)) send(rank, message);
  }
}

}  // namespace closeranks::internal
