#include "lifecycle/create.hpp"

#include <algorithm>

#include "base/descriptor_limit.hpp"
#include "base/memory_reserve.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/comm_tree.hpp"
#include "lifecycle/job_log.hpp"
#include "lifecycle/status/status_server.hpp"

namespace closeranks::internal {
namespace {

/// The numbers are consecutive so that a GroupSet of closed communicators stays small.
struct SplitNumbers {
  std::atomic<std::uint64_t> next{random_word()};
};

class CommunicatorShare final : public ServiceShare {
  void release() override { services_.reset(); }
  void await_stop(bool broken) override { Services::await_stop(broken); }

  std::optional<Services> services_{std::in_place};
};

std::vector<int> neighbours_in(const Group& group) {
  std::vector<int> ranks;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (group.peers[rank]) ranks.push_back(rank);
  }
  return ranks;
}

/// Empty if the leader is lost or late, or some rank has failed.
Fd await_segment(const Group& group, int leader, const Waiter& waiter,
                 const CommunicatorImpl* parent) {
  Fd segment;
  sleep_until(waiter, [&] {
    const bool hopeless = group.peers[leader]->drained() || group.liveness[leader]->silent.load() ||
                          (parent != nullptr && parent->interrupted()) ||
                          ControlThread::get().announced(group.id);
    segment = Endpoint::get().take_segment(group.id);
    return segment || hopeless;
  });
  return segment;
}

// A neighbour that does not get the segment is reported, to all ranks, by the first collective.
void hand_out(const Group& group, const Fd& segment, const Waiter& waiter) {
  const auto throw_if_short = watch_descriptors();
  for (const int rank : neighbours_in(group)) {
    while (rank != group.rank &&
           !Endpoint::get().send_segment(*group.peers[rank], group.id, segment) &&
           !group.lost(rank) && waiter.pause()) {
      throw_if_short();
    }
  }
}

/// The leader makes the host's memory. Empty as in await_segment().
Mapping share_segment(const Group& group, const Waiter& waiter, const CommunicatorImpl* parent) {
  const std::vector<int> neighbours = neighbours_in(group);
  const bool leads = group.rank == neighbours.front();
  const Fd file =
      leads ? create_shared_memory(
                  "closeranks",
                  Segment::bytes(neighbours.size(), CommunicatorImpl::sizing_for(group).piece))
            : await_segment(group, neighbours.front(), waiter, parent);
  if (!file) return {};
  Mapping segment(file, Segment::bytes(neighbours.size()));
  if (leads) hand_out(group, file, waiter);
  return segment;
}

/// For the exception that is being handled.
void fail_for_all(CommunicatorImpl& impl, const char* during) {
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  impl.abort(describe_current_failure(during));
  ControlThread::get().announce(impl.group(), impl.error_state().fault());
}

// A rank's death lowers the quorum only for those who have had a heartbeat from the rank.
void await_first_heartbeats(CommunicatorImpl& impl, const Waiter& waiter, const char* during) {
  const Group& group = impl.group();
  std::vector<int> awaited;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank != group.rank && (group.elastic || group.peers[rank])) awaited.push_back(rank);
  }
  std::vector<int> gone;
  const bool in_time = sleep_until(waiter, [&] {
    std::erase_if(awaited, [&](int rank) { return group.liveness[rank]->has_answered.load(); });
    // A link may take longer than the heartbeat limit to find its address.
    std::ranges::copy_if(awaited, std::back_inserter(gone), [&](int rank) {
      const auto& link = group.links[rank];
      return group.lost(rank) && !(link && link->state() == Link::State::dialling);
    });
    return awaited.empty() || !gone.empty() || impl.error_state().broken();
  });
  if (!gone.empty()) impl.error_state().report_gone(gone, during);
  if (!in_time) impl.error_state().report_timeout(awaited, during, waiter.timeout());
}

}  // namespace

std::shared_ptr<CommunicatorImpl> form(Group group, const Waiter& waiter, Seconds timeout, Isa isa,
                                       const char* during, CommunicatorImpl* parent,
                                       CommunicatorImpl* predecessor) {
  Mapping segment;
  std::exception_ptr failure;
  try {
    segment = share_segment(group, waiter, parent);
  } catch (...) {
    failure = std::current_exception();
  }
  Endpoint::get().refuse_segment(group.id);
  // A rank with no segment makes the communicator too, to take part in the recovery.
  const bool stranded = segment.data() == nullptr;
  const int leader = neighbours_in(group).front();
  const bool leader_lost = group.lost(leader);
  const std::optional<Fault> announced = ControlThread::get().announced(group.id);
  group.tree->add(group);
  log_new_epoch(group, predecessor, during);
  auto impl = CommunicatorImpl::make(std::move(group), std::move(segment), timeout, isa,
                                     std::make_unique<CommunicatorShare>());
  try {
    if (failure) std::rethrow_exception(failure);
    if (parent != nullptr && parent->interrupted())
      impl->take_interruption(parent->error_state().fault());
    if (announced) impl->error_state().report(*announced);
    if (stranded && leader_lost) impl->error_state().report_gone({leader}, during);
    if (stranded) impl->error_state().report_timeout({leader}, during, waiter.timeout());
    await_first_heartbeats(*impl, waiter, during);
  } catch (...) {
    fail_for_all(*impl, during);
    if (predecessor != nullptr) predecessor->keep_failed_successor(impl);
    throw;
  }
  return impl;
}

void await_all_ranks(CommunicatorImpl& impl, const Waiter& waiter, const char* during) {
  const Work barrier = impl.run({Collective::init}, Mode::async);
  try {
    while (!barrier.wait(kInterruptInterval)) waiter.check();
  } catch (...) {
    if (!impl.error_state().broken()) fail_for_all(impl, during);
    impl.fail_all();
    throw;
  }
  log_start(impl);
}

std::shared_ptr<CommunicatorImpl> split(CommunicatorImpl& parent, std::optional<std::int64_t> color,
                                        std::int64_t key) {
  parent.require_open();
  const LifecycleScope scope;
  struct SplitInfo {
    std::int64_t joins;
    std::int64_t color;
    std::int64_t key;
    std::uint64_t communicator;
  };
  const SplitInfo mine{color.has_value(), color.value_or(0), key,
                       per_process<SplitNumbers>().next++};
  std::vector<SplitInfo> infos(parent.size());
  parent.run({Collective::split, Array(&mine, 1), infos}, Mode::blocking);
  if (!color) return nullptr;

  const Phase phase("forming a group");
  std::vector<int> ranks;
  for (int rank = 0; rank < parent.size(); ++rank) {
    if (infos[rank].joins != 0 && infos[rank].color == *color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return infos[rank].key; });
  Group group = parent.group().part({infos[ranks[0]].communicator, 0}, ranks);
  group.start_afresh();
  const Waiter waiter(parent.error_state().timeout());
  auto child = form(std::move(group), waiter, waiter.timeout(), parent.isa(), "split", &parent);
  try {
    await_all_ranks(*child, waiter, "split");
  } catch (const RankFailure&) {
    // The rank that the child misses may only have left after a failure in the parent.
    parent.error_state().refresh();
    if (parent.error_state().broken()) std::rethrow_exception(parent.error_state().error());
    throw;
  }
  return child;
}

}  // namespace closeranks::internal
