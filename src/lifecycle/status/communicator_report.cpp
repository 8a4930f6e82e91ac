#include "lifecycle/status/communicator_report.hpp"

#include <algorithm>
#include <set>
#include <thread>

#include "runtime/recording/wording.hpp"

namespace closeranks::internal {
namespace {

// A long transfer has shorter stalls all the time.
constexpr std::chrono::milliseconds kRealStall{500};
constexpr std::chrono::milliseconds kTimeForHostsToAnswer{700};
constexpr std::size_t kMostWaitsShown = 8;

std::string title_of(const Group& group) {
  return concat(group.is_root ? "the job" : "the group of " + spell_ranks(group.members),
                group.id.epoch == 0 ? "" : concat(" in epoch ", group.id.epoch));
}

void add_members(const Group& group, RankReport& report) {
  using State = RankReport::Member::State;
  std::set<std::uint64_t> known;
  for (const RankReport::Member& member : report.members) known.insert(member.process);
  for (int rank = 0; rank < group.size(); ++rank) {
    if (known.contains(group.liveness[rank]->process)) continue;
    const bool here = group.machines[rank] == group.machines[group.rank];
    const bool ended = rank != group.rank && group.ended(rank);
    report.members.push_back({group.liveness[rank]->process, group.members[rank],
                              ended  ? State::ended
                              : here ? State::here
                                     : State::elsewhere});
  }
}

/// A remote rank that this one waits for may only be passing on the wait.
std::vector<int> look_behind(CommunicatorImpl& impl, const PendingCall& pending) {
  FaultPropagator* propagator = impl.error_state().propagator();
  const auto remote = [&](int rank) { return impl.group().links[rank] != nullptr; };
  if (pending.call_number == 0 || std::ranges::none_of(pending.awaited, remote)) {
    return pending.awaited;
  }
  propagator->begin_survey(pending.call_number);
  const TimePoint give_up = Clock::now() + kTimeForHostsToAnswer;
  while (!propagator->survey_complete() && Clock::now() < give_up) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  const std::vector<int> absent = propagator->survey_culprits();
  return absent.empty() ? pending.awaited : absent;
}

void add_waits(CommunicatorImpl& impl, std::vector<PendingCall> calls, bool driven,
               RankReport& report) {
  const Group& group = impl.group();
  const std::string place = group.is_root ? "" : " in " + title_of(group);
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
    RankReport::Wait wait{
        concat(pending.record.text(group.members), place, in_background ? " in the background" : "",
               pending.more == 0 ? "" : concat(" (and ", pending.more, " more)"),
               pending.awaits_decision ? ", agreeing on its outcome" : ""),
        now - std::min(pending.stalled_since, now),
        {},
        pending.holds_up};
    wait.unattended = collective && pending.background && !driven;
    if (wait.lasted > kRealStall) {
      wait.awaited = impl.error_state().ids_of(look_behind(impl, pending));
    } else if (report.quiet > 2 * kRealStall) {
      wait.what += ", moving data";
      wait.lasted = report.quiet;
    } else {
      wait.awaited = impl.error_state().ids_of(pending.awaited);
    }
    report.waits.push_back(std::move(wait));
  }
}

}  // namespace

void report_on(CommunicatorImpl& impl, RankReport& report) {
  const Group& group = impl.group();
  add_members(group, report);
  if (impl.error_state().broken()) {
    report.faults.push_back(concat("the communicator of ", title_of(group),
                                   " is broken: ", impl.error_state().fault().message));
  }
  for (ProgressQueue* queue : impl.queues()) {
    Snapshot snapshot = queue->snapshot();
    add_waits(impl, std::move(snapshot.pending), queue->driven(), report);
    if (snapshot.last_calls.empty()) continue;
    const bool collectives = snapshot.last_calls[0].kind == CallRecord::Kind::collective;
    RankReport::History history{
        concat(collectives ? "collectives of " : "messages of ", title_of(group))};
    for (const CallRecord& record : snapshot.last_calls) {
      history.calls.push_back(record.text(group.members) + (record.failed ? " failed" : ""));
    }
    report.histories.push_back(std::move(history));
  }
}

}  // namespace closeranks::internal
