#include "world.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

namespace closeranks::internal::simulation {
namespace {

// In least heartbeat limits. A partial partition can take an epoch for each rank that it costs.
constexpr Time kLongestRecovery = 30;

constexpr unsigned bit(AgreementMessage::Kind kind) { return 1U << static_cast<unsigned>(kind); }

}  // namespace

TimePoint World::Process::clock(Time time) const {
  return TimePoint(Clock::duration(plan.clock_offset + time * plan.clock_per_mille / 1000));
}

Time World::Process::time_of(TimePoint reading) const {
  if (reading == kNever) return kForever;
  return (reading.time_since_epoch().count() - plan.clock_offset) * 1000 / plan.clock_per_mille + 1;
}

World::World(std::uint64_t seed, int size, Tally& tally, bool tracing)
    : stage_(seed, size, tally, tracing), network_(stage_) {
  const Scenario& scenario = stage_.scenario;
  stage_.trace(name_of(scenario.theme), " among ", scenario.size(), " processes");
  for (const ProcessPlan& plan : scenario.processes) {
    stage_.trace("process ", processes_.size(), " on host ", plan.host, " has id ", plan.id,
                 " and a limit of ", plan.heartbeat_limit / 1000, " us");
    processes_.emplace_back(stage_, network_, static_cast<int>(processes_.size()));
  }
  for (const int one : scenario.groups[0].processes) {
    for (const int other : scenario.groups[0].processes) {
      if (one > other || network_.local(one, other)) continue;
      LinkEnd::connect_at_once(*processes_[one].transport.end_to(other),
                               *processes_[other].transport.end_to(one));
    }
  }
  for (const GroupPlan& plan : scenario.groups) {
    groups_.push_back({groups_.size(), plan, {}, std::vector<bool>(scenario.size())});
    Group& group = groups_.back();
    group.epochs.emplace_back(stage_, plan.processes);
    stage_.trace("epoch ", group.number, ".0 has processes ", plan.processes,
                 plan.elastic ? ", elastic" : "", plan.one_host ? ", on one host" : "");
    std::vector<int> indices = plan.processes;
    if (plan.newcomer) indices.push_back(*plan.newcomer);
    for (const int index : indices) {
      Process& process = processes_[index];
      process.ranks.emplace_back(
          stage_, group, Control{process.protocol, process.table, process.transport}, index);
    }
  }
}

void World::run() {
  const Scenario& scenario = stage_.scenario;
  Time next_look = 0;
  while (true) {
    const auto alarm = std::ranges::min_element(stage_.alarms);
    const bool faults_remain = next_fault_ < scenario.faults.size();
    const Time next_event = faults_remain ? last_fault_at_ + scenario.faults[next_fault_].delay
                                          : std::max(next_look, calm_from_);
    stage_.now = std::max(stage_.now, std::min(*alarm, next_event));
    if (*alarm < next_event) {
      step(static_cast<int>(alarm - stage_.alarms.begin()));
    } else if (faults_remain) {
      inflict_next_fault();
    } else if (std::ranges::all_of(groups_, [this](const Group& each) { return settled(each); })) {
      break;
    } else {
      demand(stage_.now < calm_from_ + kLongestRecovery * scenario.limit,
             "no progress after the faults stopped");
      next_look = stage_.now + scenario.limit / 8;
    }
  }
  for (const Process& process : processes_) {
    if (!process.dead) std::ranges::for_each(process.ranks, &Rank::check_fate);
  }
  Tally& tally = stage_.tally;
  tally.count(Path::job_thawed, scenario.theme == Scenario::Theme::job_freeze);
  tally.count(Path::death_in_pause_survived, scenario.theme == Scenario::Theme::death_in_pause);
  if (scenario.theme == Scenario::Theme::outages) {
    for (const Group& group : groups_) demand(group.epochs.size() == 1, "an outage failed a call");
    tally.count(Path::outage_outlasted);
  }
  const auto recovery = static_cast<double>(stage_.now - calm_from_);
  tally.slowest_recovery = std::max(tally.slowest_recovery, recovery / scenario.limit);
}

bool World::cut_for_good(int one, int other) const {
  const LinkEnd* end = processes_[one].transport.end_to(other);
  return end != nullptr &&
         (end->link().state() == Link::State::ended || network_.cut_for_good(one, other));
}

// All the living ranks that are still in make up one epoch, which works.
bool World::settled(const Group& group) const {
  const Epoch& last = group.epochs.back();
  int present = 0;
  for (const Process& process : processes_) {
    for (const Rank& rank : process.ranks) {
      if (process.dead || &rank.group() != &group || rank.epoch() == nullptr) continue;
      if (rank.epoch() != &last) return false;
      ++present;
    }
  }
  if (present == 0) return true;
  if (present != last.size() || !last.worked_after(calm_from_)) return false;
  for (const Epoch::Member& one : last.members) {
    for (const Epoch::Member& other : last.members) {
      if (cut_for_good(one.process, other.process)) return false;
    }
  }
  return true;
}

void World::step(int index) {
  Process& process = processes_[index];
  stage_.alarms[index] = kForever;
  if (process.dead) return;
  if (stage_.now < process.frozen_until) return stage_.wake(index, process.frozen_until);
  stage_.tally.count(Path::step);

  const TimePoint clock = process.clock(stage_.now);
  for (const Mailbox::Item& item : process.transport.receive(process.protocol.detector(), clock)) {
    take(process, item, clock);
  }
  for (Rank& rank : process.ranks) rank.step(clock);
  process.table.seal_all();
  MembershipProtocol::Progress progress = process.protocol.advance(clock);
  stage_.wake(index, process.time_of(progress.next));
  spread_news(index, progress);
  for (const ProcessId peer : progress.overdue)
    process.transport.note_overdue(static_cast<int>(peer));

  const unsigned kinds_sent = inspect(index, progress.outgoing);
  const bool ambushed = springs_ambush(kinds_sent);
  Fault* fault = ambushed ? &stage_.scenario.faults[next_fault_] : nullptr;
  Time departure = stage_.now;
  if (ambushed && fault->ambush.value().strikes_sender) fault->victims = {index};
  const bool freezes = ambushed && fault->kind == Fault::Kind::freeze &&
                       std::ranges::count(fault->victims, index) != 0;
  for (auto& [receiver, message] : progress.outgoing) {
    if (freezes && stage_.random.one_in(3)) departure = stage_.now + fault->span;
    process.transport.send(static_cast<int>(receiver), message, departure);
  }
  if (ambushed) inflict_next_fault();
  if (process.dead) {
    stage_.tally.count(Path::coordinator_died_proposing,
                       (kinds_sent & bit(AgreementMessage::Kind::propose)) != 0);
    stage_.tally.count(
        Path::coordinator_died_deciding,
        (kinds_sent & bit(AgreementMessage::Kind::decide)) != 0 && !progress.news.empty());
  } else if (stage_.scenario.exits && std::ranges::all_of(process.ranks, &Rank::out) &&
             stage_.random.one_in(4)) {
    stage_.trace("process ", index, " exits");
    kill(index, false, true);
  }
}

void World::take(Process& process, const Mailbox::Item& item, TimePoint clock) {
  using Kind = Mailbox::Item::Kind;
  if (item.kind == Kind::message) {
    stage_.tally.count(Path::message);
    if (item.message[0] != kGrant)
      return process.protocol.receive(item.process, item.message, clock);
    return process.ranks[0].take_grant(
        Reader(ByteSpan(item.message).subspan(1)).get<std::uint64_t>());
  }
  FailureDetector& detector = process.protocol.detector();
  if (item.kind == Kind::lost_touch) return detector.lose_touch(item.process);
  detector.learn_of_death(item.process, clock);
  if (item.kind == Kind::drained) detector.learn_of_last_message(item.process, clock);
  stage_.trace("the process with id ", process.plan.id, " learns that process ", item.process,
               " died", detector.witnessed(item.process) ? ", as a witness" : "");
  std::ranges::for_each(process.ranks, &Rank::alert);
}

void World::spread_news(int index, const MembershipProtocol::Progress& progress) {
  Process& process = processes_[index];
  for (const auto& [group, recovery] : progress.news) {
    Epoch& epoch = groups_.at(group.communicator).epochs.at(group.epoch);
    for (const Round round : {Round::commit, Round::members}) {
      const auto& outcome = round == Round::commit ? recovery.decision : recovery.successor;
      if (!outcome) continue;
      stage_.trace("process ", index, " has the ",
                   round == Round::commit ? "commit decision" : "members", " of ",
                   group.communicator, ".", group.epoch, ": ranks ", outcome->members,
                   ", committed ", outcome->committed);
      epoch.record(round, *outcome);
    }
    if (recovery.successor && !recovery.evicted) {
      std::vector<int> next;
      for (const int rank : recovery.successor->members)
        next.push_back(epoch.members[rank].process);
      groups_.at(group.communicator).record_successor(stage_, group.epoch, next);
    }
    process.table.take_news(group, recovery);
  }
  // An agreement in any group may have brought word of a death.
  if (progress.news.empty() && progress.silence_changed.empty()) return;
  std::ranges::for_each(process.ranks, &Rank::alert);
  stage_.wake(index, stage_.now);
}

unsigned World::inspect(int sender, const std::vector<MembershipProtocol::Outgoing>& outgoing) {
  unsigned kinds = 0;
  const Bytes* previous = nullptr;
  for (const auto& [receiver, bytes] : outgoing) {
    // Decoding heartbeats, and each copy of what the coordinator sends to all, would slow the run
    // down.
    if (Reader(bytes).get<ControlMessage::Kind>() != ControlMessage::Kind::agreement) continue;
    if (!stage_.tracing && previous != nullptr && *previous == bytes) continue;
    previous = &bytes;
    const ControlMessage message = ControlMessage::decode(bytes);
    const AgreementMessage& body = message.body;
    if (stage_.tracing) trace(sender, receiver, message);
    kinds |= bit(body.kind);
    stage_.tally.count(Path::departure, body.kind == AgreementMessage::Kind::departed);
    stage_.tally.count(Path::vote_awaited_lease,
                       body.kind == AgreementMessage::Kind::status && !body.may_vote);
    if (body.kind == AgreementMessage::Kind::propose) {
      const auto is_out = [&](int rank) { return body.view[rank] != MemberStatus::in; };
      stage_.tally.count(Path::outcome_adopted,
                         std::ranges::any_of(body.outcome.value().members, is_out));
    } else if (body.kind == AgreementMessage::Kind::decide) {
      // A rank that has closed gets no news, but may still be the coordinator.
      Epoch& epoch = groups_.at(message.group.communicator).epochs.at(message.group.epoch);
      epoch.record(message.round, body.outcome.value());
    }
  }
  return kinds;
}

void World::trace(int sender, ProcessId receiver, const ControlMessage& message) const {
  constexpr std::array kKinds = {"status", "poll",   "propose", "accept",
                                 "decide", "defeat", "suspect", "departed"};
  constexpr std::array kMemberStatuses = {" in", " suspected", " dead", " departed"};
  const AgreementMessage& body = message.body;
  std::string view;
  for (const MemberStatus member_status : body.view)
    view += kMemberStatuses[static_cast<std::size_t>(member_status)];
  stage_.trace("  ", sender, " -> ", receiver, " on ", message.group.communicator, ".",
               message.group.epoch, message.round == Round::commit ? " commit: " : " members: ",
               kKinds[static_cast<std::size_t>(body.kind)], view, " ", body.ranks,
               body.report.ready ? " ready" : "", body.report.leaving ? " leaving" : "",
               body.may_vote ? " may vote" : "", ", outcome ",
               body.outcome.value_or(Outcome{}).members);
}

bool World::springs_ambush(unsigned kinds_sent) {
  if (next_fault_ == stage_.scenario.faults.size()) return false;
  std::optional<Fault::Ambush>& ambush = stage_.scenario.faults[next_fault_].ambush;
  if (!ambush || (ambush->sending && (kinds_sent & bit(*ambush->sending)) == 0)) return false;
  return ambush->steps_to_spare-- == 0;
}

void World::inflict_next_fault() {
  const Fault& fault = stage_.scenario.faults[next_fault_++];
  stage_.trace("FAULT: ", name_of(fault.kind), " ", fault.victims, " ", fault.others, " for ",
               fault.span == kForever ? -1 : fault.span / 1000, " us");
  last_fault_at_ = stage_.now;
  disturb_until(stage_.now);
  for (const int victim : fault.victims) inflict(fault, victim);
}

void World::inflict(const Fault& fault, int victim) {
  using Kind = Fault::Kind;
  Process& process = processes_[victim];
  const Time end = stage_.now + fault.span;
  switch (fault.kind) {
    case Kind::crash:
      return kill(victim, fault.loses_messages, !fault.unconfirmed);
    case Kind::freeze:
      // Signals that are sent together do not arrive quite together.
      process.frozen_until =
          std::max(process.frozen_until, end + stage_.random.below(stage_.scenario.limit / 10));
      return disturb_until(process.frozen_until);
    case Kind::hold_one_way:
    case Kind::hold:
    case Kind::sever:
    case Kind::reset:
    case Kind::reject:
    case Kind::close_idle:
      for (const int other : fault.others) {
        if (!network_.local(victim, other)) disturb_link(fault, victim, other);
      }
      return disturb_until(end);
    case Kind::dawdle:
      stage_.late_until[victim] = std::max(stage_.late_until[victim], end);
      return disturb_until(end);
    case Kind::abstain:
      std::ranges::for_each(process.ranks, &Rank::abstain);
      return;
    case Kind::close:
      process.ranks[stage_.random.below(process.ranks.size())].close();
      return stage_.wake(victim, stage_.now);
  }
}

void World::disturb_link(const Fault& fault, int victim, int other) {
  using Kind = Fault::Kind;
  Random& random = stage_.random;
  const Time end = stage_.now + fault.span;
  for (const auto& [sender, receiver] : {std::pair(victim, other), std::pair(other, victim)}) {
    LinkEnd& link_end = *processes_[sender].transport.end_to(receiver);
    const bool first = sender == victim;
    const bool alive = !processes_[sender].dead;
    if (fault.kind == Kind::hold || (fault.kind == Kind::hold_one_way && first)) {
      network_.hold(sender, receiver, end);
    } else if (fault.kind == Kind::reject) {
      network_.reject(sender, receiver, end);
    } else if (fault.kind == Kind::sever) {
      network_.hold(sender, receiver, kForever);
      // An end that is never told has only the silence to go by.
      if (alive && !random.one_in(4)) link_end.give_up();
    } else if (fault.kind == Kind::reset && first && alive) {
      link_end.reset(Purpose::data, random.one_in(2));
      if (random.one_in(2)) link_end.reset(Purpose::liveness, random.one_in(2));
    } else if (fault.kind == Kind::close_idle && first) {
      link_end.close_liveness();
      if (alive && random.one_in(2)) link_end.reset(Purpose::data, true);
    }
    // A firewall that comes up may also reset the connections that it finds.
    if (fault.kind == Kind::reject && alive && random.one_in(3))
      link_end.reset(Purpose::liveness, true);
  }
}

void World::kill(int index, bool loses_messages, bool confirmed) {
  if (std::exchange(processes_[index].dead, true)) return;
  stage_.tally.count(Path::crash);
  processes_[index].transport.die(loses_messages, !confirmed);
}

void World::disturb_until(Time time) {
  if (time < kForever) calm_from_ = std::max(calm_from_, time);
}

}  // namespace closeranks::internal::simulation
