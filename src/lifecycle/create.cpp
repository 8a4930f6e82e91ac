#include "lifecycle/create.hpp"

#include <algorithm>

#include "base/descriptor_limit.hpp"
#include "base/memory_reserve.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/status/status_server.hpp"

namespace closeranks::internal {
namespace {

/// The numbers are consecutive so that a GroupSet of closed communicators stays small.
struct SplitNumbers {
  std::atomic<std::uint64_t> next{random_word()};
};

std::vector<int> neighbours_in(const Roster& roster) {
  std::vector<int> ranks;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (roster.peers[rank]) ranks.push_back(rank);
  }
  return ranks;
}

/// Empty if the leader is lost or late, or some rank has failed.
Fd await_segment(const Roster& roster, int leader, const Patience& patience, const Engine* parent) {
  Fd segment;
  sleep_until(patience, [&] {
    const bool hopeless =
        roster.peers[leader]->buried() || roster.contacts[leader]->silent.load() ||
        (parent != nullptr && parent->interrupted()) || Envoy::get().announced(roster.id);
    segment = Endpoint::get().take_segment(roster.id);
    return segment || hopeless;
  });
  return segment;
}

// The first call reports a neighbour that did not get it, and to all ranks.
void hand_out(const Roster& roster, const Fd& segment, const Patience& patience) {
  const auto throw_if_short = watch_descriptors();
  for (const int rank : neighbours_in(roster)) {
    while (rank != roster.rank &&
           !Endpoint::get().send_segment(*roster.peers[rank], roster.id, segment) &&
           !roster.lost(rank) && patience.pause()) {
      throw_if_short();
    }
  }
}

/// The leader makes the host's memory. Empty as in await_segment().
Mapping share_segment(const Roster& roster, const Patience& patience, const Engine* parent) {
  const std::vector<int> neighbours = neighbours_in(roster);
  const bool leads = roster.rank == neighbours.front();
  const Fd file =
      leads ? create_shared_memory(
                  "closeranks", Segment::bytes(neighbours.size(), Engine::sizing_for(roster).piece))
            : await_segment(roster, neighbours.front(), patience, parent);
  if (!file) return {};
  Mapping segment(file, Segment::bytes(neighbours.size()));
  if (leads) hand_out(roster, file, patience);
  return segment;
}

/// For the exception that is being handled.
void fail_for_all(Engine& engine, const char* during) {
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  engine.abort(describe_current_failure(during));
  Envoy::get().announce(engine.roster(), engine.health().fault());
}

// Without a rank's lease, its death would count against the survivors.
void await_first_heartbeats(Engine& engine, const Patience& patience, const char* during) {
  const Roster& roster = engine.roster();
  std::vector<int> awaited;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (rank != roster.rank && (roster.elastic || roster.peers[rank])) awaited.push_back(rank);
  }
  std::vector<int> gone;
  const bool in_time = sleep_until(patience, [&] {
    std::erase_if(awaited, [&](int rank) { return roster.contacts[rank]->has_answered.load(); });
    // A link may take longer than the heartbeat limit to find its address.
    std::ranges::copy_if(awaited, std::back_inserter(gone), [&](int rank) {
      const auto& link = roster.links[rank];
      return roster.lost(rank) && !(link && link->state() == Link::State::dialling);
    });
    return awaited.empty() || !gone.empty() || engine.health().broken();
  });
  if (!gone.empty()) engine.health().report_gone(gone, during);
  if (!in_time) engine.health().report_timeout(awaited, during, patience.timeout());
}

}  // namespace

std::shared_ptr<Engine> form(Roster roster, const Patience& patience, Seconds timeout, Isa isa,
                             const char* during, Engine* parent, Engine* predecessor) {
  Mapping segment;
  std::exception_ptr failure;
  try {
    segment = share_segment(roster, patience, parent);
  } catch (...) {
    failure = std::current_exception();
  }
  Endpoint::get().refuse_segment(roster.id);
  // A rank with no segment makes the communicator too, to take part in the recovery.
  const bool stranded = segment.data() == nullptr;
  const int leader = neighbours_in(roster).front();
  const bool leader_lost = roster.lost(leader);
  const std::optional<Fault> announced = Envoy::get().announced(roster.id);
  auto engine = Engine::make(std::move(roster), std::move(segment), timeout, isa);
  try {
    if (failure) std::rethrow_exception(failure);
    if (parent != nullptr && parent->interrupted())
      engine->take_interruption(parent->health().fault());
    if (announced) engine->health().report(*announced);
    if (stranded && leader_lost) engine->health().report_gone({leader}, during);
    if (stranded) engine->health().report_timeout({leader}, during, patience.timeout());
    await_first_heartbeats(*engine, patience, during);
  } catch (...) {
    fail_for_all(*engine, during);
    if (predecessor != nullptr) predecessor->keep_failed_successor(engine);
    throw;
  }
  return engine;
}

void meet_first(Engine& engine, const Patience& patience, const char* during) {
  const Work barrier = engine.run({Collective::init}, Mode::async);
  try {
    while (!barrier.wait(kInterruptInterval)) patience.check();
  } catch (...) {
    if (!engine.health().broken()) fail_for_all(engine, during);
    engine.fail_all();
    throw;
  }
}

std::shared_ptr<Engine> split(Engine& parent, std::optional<std::int64_t> color, std::int64_t key) {
  parent.require_open();
  const LifecycleScope scope;
  struct Wish {
    std::int64_t joins;
    std::int64_t color;
    std::int64_t key;
    std::uint64_t communicator;
  };
  const Wish mine{color.has_value(), color.value_or(0), key, per_process<SplitNumbers>().next++};
  std::vector<Wish> wishes(parent.size());
  parent.run({Collective::split, Array(&mine, 1), wishes}, Mode::blocking);
  if (!color) return nullptr;

  const Phase phase("forming a group");
  std::vector<int> ranks;
  for (int rank = 0; rank < parent.size(); ++rank) {
    if (wishes[rank].joins != 0 && wishes[rank].color == *color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return wishes[rank].key; });
  Roster roster = parent.roster().part({wishes[ranks[0]].communicator, 0}, ranks);
  roster.start_afresh();
  const Patience patience(parent.health().timeout());
  auto child =
      form(std::move(roster), patience, patience.timeout(), parent.isa(), "split", &parent);
  meet_first(*child, patience, "split");
  return child;
}

}  // namespace closeranks::internal
