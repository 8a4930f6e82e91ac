#include "lifecycle/shrink.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/status/status_server.hpp"
#include "platform/launcher_link.hpp"
#include "runtime/comm_tree.hpp"

namespace closeranks::internal {
namespace {

/// Breaks the communicator, for the best reason known. `what` completes "rank N ...".
void give_up_epoch(Engine& engine, const std::vector<int>& excluded, const char* what) {
  Health& health = engine.health();
  health.refresh();
  if (health.broken()) return;
  const std::string caller = concat(health.name({engine.rank()}), " ", what);
  if (const std::vector<int> gone = health.all_gone(); !gone.empty()) {
    health.report({Fault::Kind::lost, health.ids_of(gone),
                   concat(caller, " after losing ", health.name(gone))});
  } else if (!excluded.empty()) {
    health.report({Fault::Kind::lost, health.ids_of(excluded),
                   concat(caller, " to exclude ", health.name(excluded))});
  } else {
    health.report_own(what);
  }
}

std::vector<int> ranks_to_exclude(const Roster& roster, const std::vector<int>& ids) {
  std::vector<int> ranks;
  for (const int id : ids) {
    if (id < 0) throw std::invalid_argument(concat("cannot exclude ", id, ", which is no id"));
    // An error may name a member of another communicator, or of an earlier epoch.
    if (std::ranges::count(roster.members, id) != 0) {
      ranks.push_back(roster.rank_of(id));
    } else if (roster.next_id != 0 && id >= roster.next_id) {
      throw std::invalid_argument(concat("cannot exclude ", id, ", which never was a member"));
    }
  }
  return ranks;
}

Timeout shrink_timed_out(const Health& health, const std::vector<int>& awaited, Seconds waited) {
  return Timeout(concat("shrink timed out after ", waited.count(), " s",
                        awaited.empty() ? "" : " waiting for " + health.name(awaited),
                        "; call it again to go on waiting, or with exclude"),
                 health.ids_of(awaited));
}

}  // namespace

std::shared_ptr<Engine> shrink(Engine& old, const std::vector<int>& exclude) {
  old.require_open();
  const LifecycleScope scope;
  // The others have gone on to that epoch, and found it broken.
  if (const auto broken = old.failed_successor()) {
    auto engine = shrink(*broken, exclude);
    old.close(true);
    return engine;
  }
  const Roster& roster = old.roster();
  Health& health = old.health();
  Seat& seat = health.seat();
  const std::vector<int> excluded = ranks_to_exclude(roster, exclude);
  const Phase phase("shrink", [&] { return health.ids_of(seat.proceedings().awaited); });
  give_up_epoch(old, excluded, "called shrink");
  if (roster.elastic) seat.convene(health.fault());
  seat.ask_to_shrink(excluded);

  const Patience patience(health.timeout());
  Proceedings proceedings;
  const bool in_time = sleep_until(patience, [&] {
    proceedings = seat.proceedings();
    return proceedings.successor || seat.evicted() || old.closed();
  });
  old.require_open();
  if (!in_time) throw shrink_timed_out(health, proceedings.awaited, patience.timeout());
  old.fail_all();
  if (seat.evicted() || !proceedings.successor) std::rethrow_exception(health.eviction());

  const auto claim = old.claim_succession();
  if (old.failed_successor()) throw Error("another call has tried to replace this communicator");
  Roster next = roster.part(roster.id.next(), proceedings.successor->members);
  std::vector<int> lost = roster.members;
  std::erase_if(lost, [&](int id) { return std::ranges::count(next.members, id) != 0; });
  if (!lost.empty() && roster.family->is_root(roster)) tell_launcher_of_eviction(lost);
  auto engine = form(std::move(next), Patience(health.timeout()), health.timeout(), old.isa(),
                     "shrink", nullptr, &old);
  old.close(true);
  return engine;
}

void interrupt(Engine& engine) {
  engine.require_open();
  if (engine.interrupted()) return;
  const LifecycleScope scope;
  Family& family = *engine.roster().family;
  Health& health = engine.health();
  // One that broke long ago must not reach what has been repaired since.
  const std::uint64_t generation = family.generation_of(health.broken() ? &engine : nullptr);
  const std::optional<Fault> cause = health.broken() ? health.fault() : family.first_fault();
  if (!cause) give_up_epoch(engine, {}, "called interrupt");
  family.interrupt(generation, cause ? *cause : health.fault());
}

bool agree(Engine& engine, bool flag) {
  const ReserveScope reserve;
  const std::uint8_t mine = flag ? 1 : 0;
  std::vector<std::uint8_t> flags(engine.size());
  engine.run({Collective::agree, Array(&mine, 1), flags}, Mode::blocking);
  return std::ranges::count(flags, 0) == 0;
}

}  // namespace closeranks::internal
