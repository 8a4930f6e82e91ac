#include "membership/membership_protocol.hpp"

#include <algorithm>
#include <numeric>

namespace closeranks::internal {
namespace {

constexpr auto kCommitRound = static_cast<std::size_t>(Round::commit);
constexpr auto kMembers = static_cast<std::size_t>(Round::members);

AgreementMessage final_answer(const std::optional<Agreement>& agreement) {
  if (!agreement) return {AgreementMessage::Kind::departed};
  return {agreement->decided() ? AgreementMessage::Kind::decide : AgreementMessage::Kind::suspect,
          {},
          agreement->decided()};
}

bool running(const std::optional<Agreement>& agreement) { return agreement && !agreement->over(); }

}  // namespace

MembershipProtocol::GroupRecord* MembershipProtocol::find(GroupId group) {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return nullptr;
  active_.insert(group);
  return &found->second;
}

void MembershipProtocol::open(GroupId group, Participants participants, bool elastic) {
  for (const ProcessId process : participants.processes) ++groups_with_[process];
  GroupRecord& record = groups_[group];
  record.participants = std::move(participants);
  record.elastic = elastic;
  // The others may have been told that this rank will never vote here.
  record.recovery.evicted = has_closed(group);
  active_.insert(group);
}

void MembershipProtocol::close(GroupId group) {
  GroupRecord* record = find(group);
  if (record == nullptr) {
    if (!tombstones_.contains(group)) add_tombstone(group, {final_answer({}), final_answer({})});
    return;
  }
  record->closed = true;
  for (Report& report : record->reports) report.leaving = true;
}

void MembershipProtocol::start_agreement(GroupId group, std::string cause) {
  GroupRecord* record = find(group);
  if (record == nullptr || !record->elastic || record->recovery.agreement_started) return;
  record->recovery.agreement_started = true;
  record->recovery.cause = std::move(cause);
}

void MembershipProtocol::seal(GroupId group, std::optional<std::uint64_t> prepared) {
  GroupRecord* record = find(group);
  if (record == nullptr) return;
  if (prepared) {
    record->reports[kCommitRound].ready = true;
    record->reports[kCommitRound].prepared = *prepared;
  } else {
    for (Report& report : record->reports) report.leaving = true;
  }
}

void MembershipProtocol::ask_to_shrink(GroupId group, const std::vector<int>& excluded) {
  GroupRecord* record = find(group);
  if (record == nullptr) return;
  Report& report = record->reports[kMembers];
  report.ready = true;
  report.excluded.insert(report.excluded.end(), excluded.begin(), excluded.end());
}

void MembershipProtocol::receive(ProcessId sender, ByteSpan bytes, TimePoint now) {
  Received received{sender, ControlMessage::decode(bytes)};
  const ControlMessage& message = received.message;
  detector_.hear(sender, now);
  if (message.kind == ControlMessage::Kind::ping) {
    detector_.grant_lease(sender, now);
    progress_.outgoing.push_back(
        {sender,
         ControlMessage{ControlMessage::Kind::pong, message.asked, detector_.limit()}.encode()});
  } else if (message.kind == ControlMessage::Kind::pong) {
    detector_.take_lease(sender, std::min(message.asked, now), message.lease);
  } else if (message.kind != ControlMessage::Kind::agreement) {
    take_closing(sender, message);
  } else if (const auto tombstone = tombstones_.find(message.group);
             tombstone != tombstones_.end()) {
    answer_straggler(tombstone->second.answers, received);
  } else if (departed_.contains(message.group)) {
    answer_straggler({final_answer({}), final_answer({})}, received);
  } else {
    find(message.group);
    unread_[message.group].push_back(std::move(received));
  }
}

MembershipProtocol::Progress MembershipProtocol::advance(TimePoint now) {
  const std::set<GroupId> active = std::exchange(active_, {});
  FailureDetector::Beat beat = detector_.advance(now);
  progress_.next = beat.next;
  progress_.overdue = std::move(beat.overdue);
  progress_.silence_changed = std::move(beat.changed);
  for (const ProcessId process : beat.to_ping) {
    progress_.outgoing.push_back(
        {process, ControlMessage{ControlMessage::Kind::ping, now}.encode()});
  }
  for (const GroupId group : active) {
    if (const auto record = groups_.find(group); record != groups_.end()) {
      const TimePoint next = advance(group, record->second, now);
      progress_.next = std::min(progress_.next, next);
    }
  }
  return std::exchange(progress_, {});
}

TimePoint MembershipProtocol::advance(GroupId group, GroupRecord& record, TimePoint now) {
  TimePoint next = advance(group, record, Round::commit, now);
  next = std::min(next, advance(group, record, Round::members, now));
  if (!record.closed && record.recovery != record.told) {
    progress_.news.emplace_back(group, record.told = record.recovery);
  }
  if (std::ranges::any_of(record.rounds, running)) {
    active_.insert(group);
    return next;
  }
  const bool has_successor = groups_.contains({group.communicator, group.epoch + 1});
  // A commit decision alone can lead to a next epoch, if it upholds a call of grow().
  const bool has_agreed = record.rounds[kCommitRound] || record.rounds[kMembers];
  if ((record.closed || record.recovery.evicted) && has_agreed && !has_successor) {
    close({group.communicator, group.epoch + 1});
  }
  if (record.closed) {
    add_tombstone(
        group, {final_answer(record.rounds[kCommitRound]), final_answer(record.rounds[kMembers])},
        record.participants);
    release(record.participants);
    groups_.erase(group);
  }
  return kNever;
}

TimePoint MembershipProtocol::advance(GroupId group, GroupRecord& record, Round round,
                                      TimePoint now) {
  const auto index = static_cast<std::size_t>(round);
  std::optional<Agreement>& agreement = record.rounds[index];
  RecoveryState& recovery = record.recovery;
  std::vector<Received>& unread = unread_[group];
  const auto first = std::stable_partition(
      unread.begin(), unread.end(), [&](const auto& each) { return each.message.round != round; });
  const bool wanted =
      round == Round::commit ? recovery.agreement_started : record.reports[index].ready;
  if (!agreement && ((first == unread.end() && !wanted) || !begin(record, round, now))) {
    if (!recovery.evicted) return kNever;
    std::for_each(first, unread.end(), [this](const Received& received) {
      answer_straggler({final_answer({}), final_answer({})}, received);
    });
    unread.erase(first, unread.end());
    return kNever;
  }

  // A `suspect` voids the leases that followed it, so it is read before any news of a death.
  std::stable_partition(first, unread.end(), [](const Received& received) {
    return received.message.body.kind == AgreementMessage::Kind::suspect;
  });
  const std::vector<ProcessId>& processes = record.participants.processes;
  std::for_each(first, unread.end(), [&](const Received& received) {
    const auto sender = std::ranges::find(processes, received.sender);
    if (sender == processes.end() || !received.message.fits(record.participants.size())) return;
    if (round == Round::commit && recovery.cause.empty()) {
      recovery.cause = received.message.cause;
    }
    agreement->receive(static_cast<int>(sender - processes.begin()), received.message.body, now);
  });
  unread.erase(first, unread.end());
  agreement->report(record.reports[index]);
  const TimePoint next = agreement->advance(now);
  for (auto& [rank, body] : agreement->take_messages()) {
    const ControlMessage message{ControlMessage::Kind::agreement,
                                 {},
                                 {},
                                 group,
                                 round,
                                 std::move(body),
                                 round == Round::commit ? recovery.cause : ""};
    progress_.outgoing.push_back({processes[rank], message.encode()});
    progress_.has_agreement_messages = true;
  }

  const std::optional<Outcome>& outcome = agreement->decided();
  (round == Round::commit ? recovery.decision : recovery.successor) = outcome;
  if (round == Round::commit) recovery.agreement_started = true;
  if (round == Round::members) recovery.awaited = agreement->awaited();
  recovery.evicted |=
      agreement->over() &&
      !(outcome && std::ranges::binary_search(outcome->members, record.participants.rank));
  return next;
}

bool MembershipProtocol::begin(GroupRecord& record, Round round, TimePoint now) {
  const Participants& participants = record.participants;
  std::vector<int> voters(participants.size());
  std::iota(voters.begin(), voters.end(), 0);
  if (record.closed || record.recovery.evicted) return false;
  if (round == Round::commit && !record.elastic) return false;
  if (round == Round::members && record.elastic) {
    if (!record.recovery.decision) return false;
    voters = record.recovery.decision->members;
  }
  for (const int rank : voters) {
    if (rank != participants.rank) detector_.watch(participants.processes[rank], now);
  }
  progress_.next = now;  // Their pings are due.
  record.rounds[static_cast<std::size_t>(round)].emplace(participants, detector_, voters);
  return true;
}

void MembershipProtocol::add_tombstone(GroupId group, const FinalAnswers& answers,
                                       const Participants& participants) {
  if (const auto unread = unread_.extract(group)) {
    for (const Received& received : unread.mapped()) answer_straggler(answers, received);
  }
  const auto tell = [&](ProcessId process, ControlMessage::Kind kind) {
    progress_.outgoing.push_back({process, ControlMessage{kind, {}, {}, group}.encode()});
  };
  const std::set<ProcessId> closed_by = std::move(closed_by_[group]);
  closed_by_.erase(group);
  for (const ProcessId process : closed_by) tell(process, ControlMessage::Kind::closed_too);

  const auto departed = [](const AgreementMessage& body) {
    return body.kind == AgreementMessage::Kind::departed;
  };
  if (std::ranges::all_of(answers, departed)) return departed_.insert(group);
  Tombstone& tombstone = tombstones_[group] = {answers};
  for (int rank = 0; rank < participants.size(); ++rank) {
    const ProcessId process = participants.processes[rank];
    if (rank == participants.rank || closed_by.contains(process) || detector_.unreachable(process))
      continue;
    tombstone.stragglers.push_back(process);
    tell(process, ControlMessage::Kind::closed);
  }
  drop_spent_tombstones();
}

void MembershipProtocol::take_closing(ProcessId sender, const ControlMessage& message) {
  const bool asks = message.kind == ControlMessage::Kind::closed;
  if (const auto tombstone = tombstones_.find(message.group); tombstone != tombstones_.end()) {
    // The sender has been told of this process's closing already.
    std::erase(tombstone->second.stragglers, sender);
    drop_spent_tombstones();
  } else if (asks && departed_.contains(message.group)) {
    progress_.outgoing.push_back(
        {sender, ControlMessage{ControlMessage::Kind::closed_too, {}, {}, message.group}.encode()});
  } else if (asks) {
    closed_by_[message.group].insert(sender);
  }
}

void MembershipProtocol::drop_spent_tombstones() {
  for (auto entry = tombstones_.begin(); entry != tombstones_.end();) {
    std::vector<ProcessId>& stragglers = entry->second.stragglers;
    std::erase_if(stragglers, [this](ProcessId process) { return detector_.unreachable(process); });
    if (stragglers.empty()) departed_.insert(entry->first);
    entry = stragglers.empty() ? tombstones_.erase(entry) : std::next(entry);
  }
}

void MembershipProtocol::forget(ProcessId process) {
  drop_spent_tombstones();
  if (!groups_with_.contains(process)) detector_.forget(process);
}

void MembershipProtocol::answer_straggler(const FinalAnswers& answers, const Received& received) {
  const ControlMessage& message = received.message;
  if (!message.body.has_view()) return;
  const AgreementMessage& body = answers[static_cast<std::size_t>(message.round)];
  progress_.outgoing.push_back(
      {received.sender,
       ControlMessage{ControlMessage::Kind::agreement, {}, {}, message.group, message.round, body}
           .encode()});
  progress_.has_agreement_messages = true;
}

void MembershipProtocol::release(const Participants& participants) {
  for (const ProcessId process : participants.processes) {
    if (--groups_with_[process] != 0) continue;
    groups_with_.erase(process);
    detector_.dead(process) ? forget(process) : detector_.unwatch(process);
    progress_.unneeded.push_back(process);
  }
}

}  // namespace closeranks::internal
