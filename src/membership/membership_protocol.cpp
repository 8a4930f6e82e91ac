#include "membership/membership_protocol.hpp"

#include <algorithm>
#include <numeric>

namespace closeranks::internal {
namespace {

constexpr auto kVerdict = static_cast<std::size_t>(Round::verdict);
constexpr auto kMembers = static_cast<std::size_t>(Round::members);

Note last_word(const std::optional<Agreement>& agreement) {
  if (!agreement) return {Note::Kind::departed};
  return {agreement->decided() ? Note::Kind::decide : Note::Kind::shun, {}, agreement->decided()};
}

bool running(const std::optional<Agreement>& agreement) { return agreement && !agreement->over(); }

}  // namespace

Council::Seat* Council::find(GroupId group) {
  const auto found = seats_.find(group);
  if (found == seats_.end()) return nullptr;
  active_.insert(group);
  return &found->second;
}

void Council::open(GroupId group, Electorate electorate, bool elastic) {
  for (const ProcessId process : electorate.processes) ++seats_with_[process];
  Seat& seat = seats_[group];
  seat.electorate = std::move(electorate);
  seat.elastic = elastic;
  active_.insert(group);
}

void Council::close(GroupId group) {
  Seat* seat = find(group);
  if (seat == nullptr) {
    if (!epitaphs_.contains(group)) bury(group, {last_word({}), last_word({})});
    return;
  }
  seat->closed = true;
  for (Report& report : seat->reports) report.leaving = true;
}

void Council::convene(GroupId group, std::string cause) {
  Seat* seat = find(group);
  if (seat == nullptr || !seat->elastic || seat->proceedings.convened) return;
  seat->proceedings.convened = true;
  seat->proceedings.cause = std::move(cause);
}

void Council::seal(GroupId group, std::optional<std::uint64_t> prepared) {
  Seat* seat = find(group);
  if (seat == nullptr) return;
  if (prepared) {
    seat->reports[kVerdict].ready = true;
    seat->reports[kVerdict].prepared = *prepared;
  } else {
    for (Report& report : seat->reports) report.leaving = true;
  }
}

void Council::ask_to_shrink(GroupId group, const std::vector<int>& excluded) {
  Seat* seat = find(group);
  if (seat == nullptr) return;
  Report& report = seat->reports[kMembers];
  report.ready = true;
  report.excluded.insert(report.excluded.end(), excluded.begin(), excluded.end());
}

void Council::receive(ProcessId sender, ByteSpan bytes, TimePoint now) {
  Received received{sender, Letter::decode(bytes)};
  const Letter& letter = received.letter;
  detector_.hear(sender, now);
  if (letter.kind == Letter::Kind::ping) {
    detector_.grant_lease(sender, now);
    progress_.mail.push_back(
        {sender, Letter{Letter::Kind::pong, letter.asked, detector_.limit()}.encode()});
  } else if (letter.kind == Letter::Kind::pong) {
    detector_.take_lease(sender, std::min(letter.asked, now), letter.lease);
  } else if (letter.kind != Letter::Kind::note) {
    take_closing(sender, letter);
  } else if (const auto epitaph = epitaphs_.find(letter.group); epitaph != epitaphs_.end()) {
    answer_for_the_closed(epitaph->second.words, received);
  } else if (departed_.contains(letter.group)) {
    answer_for_the_closed({last_word({}), last_word({})}, received);
  } else {
    find(letter.group);
    unread_[letter.group].push_back(std::move(received));
  }
}

Council::Progress Council::advance(TimePoint now) {
  const std::set<GroupId> active = std::exchange(active_, {});
  Detector::Beat beat = detector_.advance(now);
  progress_.next = beat.next;
  progress_.silence_changed = std::move(beat.changed);
  for (const ProcessId process : beat.to_ping) {
    progress_.mail.push_back({process, Letter{Letter::Kind::ping, now}.encode()});
  }
  for (const GroupId group : active) {
    if (const auto seat = seats_.find(group); seat != seats_.end()) {
      const TimePoint next = advance(group, seat->second, now);
      progress_.next = std::min(progress_.next, next);
    }
  }
  return std::exchange(progress_, {});
}

TimePoint Council::advance(GroupId group, Seat& seat, TimePoint now) {
  TimePoint next = advance(group, seat, Round::verdict, now);
  next = std::min(next, advance(group, seat, Round::members, now));
  if (!seat.closed && seat.proceedings != seat.told) {
    progress_.news.emplace_back(group, seat.told = seat.proceedings);
  }
  if (std::ranges::any_of(seat.rounds, running)) {
    active_.insert(group);
    return next;
  }
  const bool has_successor = seats_.contains({group.communicator, group.epoch + 1});
  if ((seat.closed || seat.proceedings.evicted) && seat.rounds[kMembers] && !has_successor) {
    close({group.communicator, group.epoch + 1});
  }
  if (seat.closed) {
    bury(group, {last_word(seat.rounds[kVerdict]), last_word(seat.rounds[kMembers])},
         seat.electorate);
    release(seat.electorate);
    seats_.erase(group);
  }
  return kNever;
}

TimePoint Council::advance(GroupId group, Seat& seat, Round round, TimePoint now) {
  const auto index = static_cast<std::size_t>(round);
  std::optional<Agreement>& agreement = seat.rounds[index];
  Proceedings& proceedings = seat.proceedings;
  std::vector<Received>& unread = unread_[group];
  const auto first = std::stable_partition(
      unread.begin(), unread.end(), [&](const auto& each) { return each.letter.round != round; });
  const bool wanted = round == Round::verdict ? proceedings.convened : seat.reports[index].ready;
  if (!agreement && ((first == unread.end() && !wanted) || !begin(seat, round, now))) {
    if (!proceedings.evicted) return kNever;
    std::for_each(first, unread.end(), [this](const Received& received) {
      answer_for_the_closed({last_word({}), last_word({})}, received);
    });
    unread.erase(first, unread.end());
    return kNever;
  }

  // A `shun` voids the leases that followed it, so it is read before any news of a death.
  std::stable_partition(first, unread.end(), [](const Received& received) {
    return received.letter.note.kind == Note::Kind::shun;
  });
  const std::vector<ProcessId>& processes = seat.electorate.processes;
  std::for_each(first, unread.end(), [&](const Received& received) {
    const auto sender = std::ranges::find(processes, received.sender);
    if (sender == processes.end() || !received.letter.fits(seat.electorate.size())) return;
    if (round == Round::verdict && proceedings.cause.empty()) {
      proceedings.cause = received.letter.cause;
    }
    agreement->receive(static_cast<int>(sender - processes.begin()), received.letter.note, now);
  });
  unread.erase(first, unread.end());
  agreement->report(seat.reports[index]);
  const TimePoint next = agreement->advance(now);
  for (auto& [rank, note] : agreement->take_notes()) {
    const Letter letter{Letter::Kind::note,
                        {},
                        {},
                        group,
                        round,
                        std::move(note),
                        round == Round::verdict ? proceedings.cause : ""};
    progress_.mail.push_back({processes[rank], letter.encode()});
  }

  const std::optional<Outcome>& outcome = agreement->decided();
  (round == Round::verdict ? proceedings.verdict : proceedings.successor) = outcome;
  if (round == Round::verdict) proceedings.convened = true;
  if (round == Round::members) proceedings.awaited = agreement->awaited();
  proceedings.evicted |=
      agreement->over() &&
      !(outcome && std::ranges::binary_search(outcome->members, seat.electorate.rank));
  return next;
}

bool Council::begin(Seat& seat, Round round, TimePoint now) {
  const Electorate& electorate = seat.electorate;
  std::vector<int> voters(electorate.size());
  std::iota(voters.begin(), voters.end(), 0);
  if (seat.closed || seat.proceedings.evicted) return false;
  if (round == Round::verdict && !seat.elastic) return false;
  if (round == Round::members && seat.elastic) {
    if (!seat.proceedings.verdict) return false;
    voters = seat.proceedings.verdict->members;
  }
  for (const int rank : voters) {
    if (rank != electorate.rank) detector_.watch(electorate.processes[rank], now);
  }
  progress_.next = now;  // Their pings are due.
  seat.rounds[static_cast<std::size_t>(round)].emplace(electorate, detector_, voters);
  return true;
}

void Council::bury(GroupId group, const LastWords& words, const Electorate& electorate) {
  if (const auto unread = unread_.extract(group)) {
    for (const Received& received : unread.mapped()) answer_for_the_closed(words, received);
  }
  const auto tell = [&](ProcessId process, Letter::Kind kind) {
    progress_.mail.push_back({process, Letter{kind, {}, {}, group}.encode()});
  };
  const std::set<ProcessId> closed_by = std::move(closed_by_[group]);
  closed_by_.erase(group);
  for (const ProcessId process : closed_by) tell(process, Letter::Kind::closed_too);

  const auto departed = [](const Note& note) { return note.kind == Note::Kind::departed; };
  if (std::ranges::all_of(words, departed)) return departed_.insert(group);
  Epitaph& epitaph = epitaphs_[group] = {words};
  for (int rank = 0; rank < electorate.size(); ++rank) {
    const ProcessId process = electorate.processes[rank];
    if (rank == electorate.rank || closed_by.contains(process) || detector_.unreachable(process))
      continue;
    epitaph.stragglers.push_back(process);
    tell(process, Letter::Kind::closed);
  }
  drop_spent_epitaphs();
}

void Council::take_closing(ProcessId sender, const Letter& letter) {
  const bool asks = letter.kind == Letter::Kind::closed;
  if (const auto epitaph = epitaphs_.find(letter.group); epitaph != epitaphs_.end()) {
    // The sender has been told of this process's closing already.
    std::erase(epitaph->second.stragglers, sender);
    drop_spent_epitaphs();
  } else if (asks && departed_.contains(letter.group)) {
    progress_.mail.push_back(
        {sender, Letter{Letter::Kind::closed_too, {}, {}, letter.group}.encode()});
  } else if (asks) {
    closed_by_[letter.group].insert(sender);
  }
}

void Council::drop_spent_epitaphs() {
  for (auto entry = epitaphs_.begin(); entry != epitaphs_.end();) {
    std::vector<ProcessId>& stragglers = entry->second.stragglers;
    std::erase_if(stragglers, [this](ProcessId process) { return detector_.unreachable(process); });
    if (stragglers.empty()) departed_.insert(entry->first);
    entry = stragglers.empty() ? epitaphs_.erase(entry) : std::next(entry);
  }
}

void Council::forget(ProcessId process) {
  drop_spent_epitaphs();
  if (!seats_with_.contains(process)) detector_.forget(process);
}

void Council::answer_for_the_closed(const LastWords& words, const Received& received) {
  const Letter& letter = received.letter;
  if (!letter.note.has_view()) return;
  const Note& note = words[static_cast<std::size_t>(letter.round)];
  progress_.mail.push_back(
      {received.sender,
       Letter{Letter::Kind::note, {}, {}, letter.group, letter.round, note}.encode()});
}

void Council::release(const Electorate& electorate) {
  for (const ProcessId process : electorate.processes) {
    if (--seats_with_[process] != 0) continue;
    seats_with_.erase(process);
    detector_.dead(process) ? forget(process) : detector_.unwatch(process);
    progress_.unneeded.push_back(process);
  }
}

}  // namespace closeranks::internal
