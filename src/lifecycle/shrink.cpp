#include "lifecycle/shrink.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/comm_tree.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/status/status_server.hpp"
#include "platform/launcher_link.hpp"

namespace closeranks::internal {
namespace {

/// Breaks the communicator, for the best reason known. `what` completes "rank N ...".
void give_up_epoch(CommunicatorImpl& impl, const std::vector<int>& excluded, const char* what) {
  ErrorState& error_state = impl.error_state();
  error_state.refresh();
  if (error_state.broken()) return;
  const std::string caller = concat(error_state.name({impl.rank()}), " ", what);
  if (const std::vector<int> gone = error_state.all_gone(); !gone.empty()) {
    error_state.report({Fault::Kind::lost, error_state.ids_of(gone),
                        concat(caller, " after losing ", error_state.name(gone))});
  } else if (!excluded.empty()) {
    error_state.report({Fault::Kind::lost, error_state.ids_of(excluded),
                        concat(caller, " to exclude ", error_state.name(excluded))});
  } else {
    error_state.report_own(what);
  }
}

std::vector<int> ranks_to_exclude(const Group& group, const std::vector<int>& ids) {
  std::vector<int> ranks;
  for (const int id : ids) {
    if (id < 0) throw std::invalid_argument(concat("cannot exclude ", id, ", which is no id"));
    // An error may name a member of another communicator, or of an earlier epoch.
    if (std::ranges::count(group.members, id) != 0) {
      ranks.push_back(group.rank_of(id));
    } else if (group.next_id != 0 && id >= group.next_id) {
      throw std::invalid_argument(concat("cannot exclude ", id, ", which never was a member"));
    }
  }
  return ranks;
}

Timeout shrink_timed_out(const ErrorState& error_state, const std::vector<int>& awaited,
                         Seconds waited) {
  return Timeout(concat("shrink timed out after ", waited.count(), " s",
                        awaited.empty() ? "" : " waiting for " + error_state.name(awaited),
                        "; call it again to go on waiting, or with exclude"),
                 error_state.ids_of(awaited));
}

}  // namespace

std::shared_ptr<CommunicatorImpl> shrink(CommunicatorImpl& old, const std::vector<int>& exclude) {
  old.require_open();
  const LifecycleScope scope;
  // The others have gone on to that epoch, and found it broken.
  if (const auto broken = old.failed_successor()) {
    auto impl = shrink(*broken, exclude);
    old.close(true);
    return impl;
  }
  const Group& group = old.group();
  ErrorState& error_state = old.error_state();
  MembershipHandle& membership = error_state.membership();
  const std::vector<int> excluded = ranks_to_exclude(group, exclude);
  const Phase phase("shrink", [&] { return error_state.ids_of(membership.recovery().awaited); });
  give_up_epoch(old, excluded, "called shrink");
  if (group.elastic) membership.start_agreement(error_state.fault());
  membership.ask_to_shrink(excluded);

  const Waiter waiter(error_state.timeout());
  RecoveryState recovery;
  const bool in_time = sleep_until(waiter, [&] {
    recovery = membership.recovery();
    return recovery.successor || membership.evicted() || old.closed();
  });
  old.require_open();
  if (!in_time) throw shrink_timed_out(error_state, recovery.awaited, waiter.timeout());
  old.fail_all();
  if (membership.evicted() || !recovery.successor) std::rethrow_exception(error_state.eviction());

  const auto claim = old.claim_succession();
  if (old.failed_successor()) throw Error("another call has tried to replace this communicator");
  Group next = group.part(group.id.next(), recovery.successor->members);
  std::vector<int> lost = group.members;
  std::erase_if(lost, [&](int id) { return std::ranges::count(next.members, id) != 0; });
  if (!lost.empty() && group.is_root) tell_launcher_of_eviction(lost);
  auto impl = form(std::move(next), Waiter(error_state.timeout()), error_state.timeout(), old.isa(),
                   "shrink", nullptr, &old);
  old.close(true);
  return impl;
}

void interrupt(CommunicatorImpl& impl) {
  impl.require_open();
  if (impl.interrupted()) return;
  const LifecycleScope scope;
  CommTree& tree = *impl.group().tree;
  ErrorState& error_state = impl.error_state();
  // A communicator that broke long ago must not reach those that have been made since.
  if (error_state.broken()) return tree.interrupt(impl.group().generation, error_state.fault());
  const std::uint64_t generation = tree.generation();
  for (const auto& other : tree.made_in(generation, generation)) {
    if (other->interrupted() || !other->error_state().broken()) continue;
    return tree.interrupt(generation, other->error_state().fault());
  }
  give_up_epoch(impl, {}, "called interrupt");
  tree.interrupt(generation, error_state.fault());
}

bool agree(CommunicatorImpl& impl, bool flag) {
  const ReserveScope reserve;
  const std::uint8_t mine = flag ? 1 : 0;
  std::vector<std::uint8_t> flags(impl.size());
  impl.run({Collective::agree, Array(&mine, 1), flags}, Mode::blocking);
  return std::ranges::count(flags, 0) == 0;
}

}  // namespace closeranks::internal
