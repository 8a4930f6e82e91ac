#include "lifecycle/status/communicator_report.hpp"

#include <algorithm>
#include <set>
#include <thread>

#include "runtime/comm_tree.hpp"
#include "runtime/recording/wording.hpp"

namespace closeranks::internal {
namespace {

// A long transfer has shorter stalls all the time.
constexpr std::chrono::milliseconds kRealStall{500};
constexpr std::chrono::milliseconds kTimeForHostsToAnswer{700};
constexpr std::size_t kMostWaitsShown = 8;

std::string title_of(const Roster& roster) {
  return concat(
      roster.family->is_root(roster) ? "the job" : "the group of " + spell_ranks(roster.members),
      roster.id.epoch == 0 ? "" : concat(" in epoch ", roster.id.epoch));
}

void add_members(const Roster& roster, RankReport& report) {
  using State = RankReport::Member::State;
  std::set<std::uint64_t> known;
  for (const RankReport::Member& member : report.members) known.insert(member.process);
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (known.contains(roster.contacts[rank]->process)) continue;
    const bool here = roster.machines[rank] == roster.machines[roster.rank];
    const bool ended = rank != roster.rank && roster.ended(rank);
    report.members.push_back({roster.contacts[rank]->process, roster.members[rank],
                              ended  ? State::ended
                              : here ? State::here
                                     : State::elsewhere});
  }
}

/// A remote rank that this one waits for may only be passing on the wait.
std::vector<int> look_behind(Engine& engine, const PendingCall& pending) {
  Liaison* liaison = engine.health().liaison();
  const auto remote = [&](int rank) { return engine.roster().links[rank] != nullptr; };
  if (pending.exchange_number == 0 || std::ranges::none_of(pending.awaited, remote)) {
    return pending.awaited;
  }
  liaison->begin_survey(pending.exchange_number);
  const TimePoint give_up = Clock::now() + kTimeForHostsToAnswer;
  while (!liaison->survey_complete() && Clock::now() < give_up) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  const std::vector<int> absent = liaison->survey_culprits();
  return absent.empty() ? pending.awaited : absent;
}

void add_waits(Engine& engine, std::vector<PendingCall> calls, bool driven, RankReport& report) {
  const Roster& roster = engine.roster();
  const std::string place = roster.family->is_root(roster) ? "" : " in " + title_of(roster);
  std::stable_partition(calls.begin(), calls.end(),
                        [](const PendingCall& pending) { return pending.holds_up; });
  if (calls.size() > kMostWaitsShown) {
    calls[kMostWaitsShown - 1].more += calls.size() - kMostWaitsShown;
    calls.resize(kMostWaitsShown);
  }
  for (const PendingCall& pending : calls) {
    const TimePoint now = Clock::now();
    const bool collective = pending.record.kind == CallRecord::Kind::collective;
    const bool in_background = collective ? pending.background : !pending.holds_up;
    RankReport::Wait wait{concat(pending.record.text(roster.members), place,
                                 in_background ? " in the background" : "",
                                 pending.more == 0 ? "" : concat(" (and ", pending.more, " more)"),
                                 pending.awaits_verdict ? ", agreeing on its outcome" : ""),
                          now - std::min(pending.stalled_since, now),
                          {},
                          pending.holds_up};
    wait.unattended = collective && pending.background && !driven;
    if (wait.lasted > kRealStall) {
      wait.awaited = engine.health().ids_of(look_behind(engine, pending));
    } else if (report.quiet > 2 * kRealStall) {
      wait.what += ", moving data";
      wait.lasted = report.quiet;
    } else {
      wait.awaited = engine.health().ids_of(pending.awaited);
    }
    report.waits.push_back(std::move(wait));
  }
}

}  // namespace

void report_on(Engine& engine, RankReport& report) {
  const Roster& roster = engine.roster();
  add_members(roster, report);
  if (engine.health().broken()) {
    report.faults.push_back(concat("the communicator of ", title_of(roster),
                                   " is broken: ", engine.health().fault().message));
  }
  for (Activity* activity : engine.activities()) {
    Snapshot snapshot = activity->snapshot();
    add_waits(engine, std::move(snapshot.pending), activity->driven(), report);
    if (snapshot.last_calls.empty()) continue;
    const bool collectives = snapshot.last_calls[0].kind == CallRecord::Kind::collective;
    RankReport::History history{
        concat(collectives ? "collectives of " : "messages of ", title_of(roster))};
    for (const CallRecord& record : snapshot.last_calls) {
      history.calls.push_back(record.text(roster.members) + (record.failed ? " failed" : ""));
    }
    report.histories.push_back(std::move(history));
  }
}

}  // namespace closeranks::internal
