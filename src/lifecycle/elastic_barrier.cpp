#include "lifecycle/elastic_barrier.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/elastic_table.hpp"
#include "lifecycle/status/status_server.hpp"

namespace closeranks::internal {
namespace {

constexpr const char* kUntilShrink = "this table works again only after shrink()";

/// For the exception that is being handled. A fault that was announced earlier stands.
Fault give_up(const Group& group) {
  const std::vector<int> self = group.ids_of({group.rank});
  Fault fault{Fault::Kind::other, self,
              concat(name_ranks(self), " ", describe_current_failure("barrier"))};
  ControlThread::get().announce(group, fault);
  ControlThread::get().close(group.id);
  return fault;
}

Group group_of(const ElasticTable& table, const Group& whole) {
  std::uint64_t name = mix(mix(whole.id.communicator, whole.id.epoch), table.shared_ranks);
  name = mix(name, table.experts);
  std::vector<int> ranks;
  for (const int origin : table.origins) {
    const auto found = std::ranges::find(whole.origins, origin);
    if (found == whole.origins.end()) {
      throw std::invalid_argument(
          concat("elastic_info has original rank ", origin, ", which is a member no more"));
    }
    ranks.push_back(static_cast<int>(found - whole.origins.begin()));
    name = mix(name, origin);
  }
  if (std::ranges::count(ranks, whole.rank) == 0) {
    throw std::invalid_argument(concat("elastic_info leaves out this rank, original rank ",
                                       whole.origins[whole.rank], ", so it must not call"));
  }
  return whole.part({name, 0}, ranks);
}

}  // namespace

/// A hidden communicator for each elastic table that has been used on a parent. Its name follows
/// from the table, so its ranks need neither the others nor a parent that works.
class BarrierSubgroups {
 public:
  explicit BarrierSubgroups(CommunicatorImpl& parent) : parent_(parent) {}

  Work barrier(std::span<const std::int32_t> entries, std::optional<Seconds> timeout, Mode mode);

 private:
  struct Subgroup {
    std::mutex forming;
    std::exception_ptr error;  ///< Why it could not be formed.
    std::shared_ptr<CommunicatorImpl> impl;
  };

  std::shared_ptr<CommunicatorImpl> find_or_form(const Group& group, Seconds timeout);
  void oob_barrier(const Group& group, const Waiter& waiter) const;

  CommunicatorImpl& parent_;
  std::mutex mutex_;
  std::map<GroupId, Subgroup> subgroups_;
  std::vector<std::int32_t> latest_entries_;  ///< A program mostly keeps to one table.
  std::shared_ptr<CommunicatorImpl> latest_;
};

Work BarrierSubgroups::barrier(std::span<const std::int32_t> entries,
                               std::optional<Seconds> timeout, Mode mode) {
  if (timeout) validate_timeout(*timeout);
  std::unique_lock lock(mutex_);
  auto impl = std::ranges::equal(entries, latest_entries_) ? latest_ : nullptr;
  lock.unlock();
  if (!impl) {
    const LifecycleScope scope;
    const Group& whole = parent_.group();
    impl = find_or_form(group_of(ElasticTable::decode(entries, whole.width), whole),
                        timeout.value_or(parent_.error_state().timeout()));
    const std::lock_guard relock(mutex_);
    latest_entries_.assign(entries.begin(), entries.end());
    latest_ = impl;
  }
  return impl->run({.collective = Collective::barrier, .timeout = timeout}, mode);
}

std::shared_ptr<CommunicatorImpl> BarrierSubgroups::find_or_form(const Group& group,
                                                                 Seconds timeout) {
  std::unique_lock lock(mutex_);
  Subgroup& subgroup = subgroups_[group.id];
  lock.unlock();
  const std::lock_guard forming(subgroup.forming);
  if (subgroup.error) std::rethrow_exception(subgroup.error);
  if (subgroup.impl) return subgroup.impl;
  try {
    const Phase phase("the first barrier with an elastic_info");
    oob_barrier(group, Waiter(timeout));
    auto impl = form(group, Waiter(timeout), parent_.error_state().timeout(), parent_.isa(),
                     "barrier", &parent_);
    parent_.add_child(impl);
    return subgroup.impl = std::move(impl);
  } catch (const Error&) {
    give_up(group);
    subgroup.error = std::current_exception();
    throw;
  } catch (...) {
    subgroup.error = error_for(give_up(group), kUntilShrink);
    throw;
  }
}

// Creating the communicator would show only whether a host's leader is missing. An empty OOB
// message says "here". A rank that gives up announces its fault, which also reaches those who have
// passed this barrier meanwhile.
void BarrierSubgroups::oob_barrier(const Group& group, const Waiter& waiter) const {
  const auto inbox = OobQueue::open(group.id);
  std::vector<ProcessId> processes;
  std::vector<int> absent;
  for (int rank = 0; rank < group.size(); ++rank) {
    processes.push_back(group.liveness[rank]->process);
    if (rank != group.rank) absent.push_back(rank);
  }
  ControlThread::get().send(processes, group.id, {});

  std::optional<Fault> fault;
  const bool in_time = sleep_until(waiter, [&] {
    for (const auto& message : inbox->take_all()) {
      std::erase_if(absent, [&](int rank) { return processes[rank] == message.first; });
    }
    std::vector<int> lost = absent;
    std::erase_if(lost, [&](int rank) { return !group.lost(rank); });
    fault = ControlThread::get().announced(group.id);
    if (!fault && parent_.interrupted()) fault = parent_.error_state().fault();
    if (!fault && !lost.empty()) {
      fault = {Fault::Kind::lost, group.ids_of(lost),
               concat("barrier failed: the job has lost ", name_ranks(group.ids_of(lost)))};
    }
    return absent.empty() || fault || parent_.closed();
  });
  parent_.require_open();
  if (!in_time) {
    fault = {Fault::Kind::timeout, group.ids_of(absent),
             concat("barrier timed out after ", waiter.timeout().count(), " s waiting for ",
                    name_ranks(group.ids_of(absent)), " to call it with the same elastic_info")};
  }
  if (!fault) return;
  ControlThread::get().announce(group, *fault);
  std::rethrow_exception(error_for(*fault, kUntilShrink));
}

Work elastic_barrier(CommunicatorImpl& parent, std::span<const std::int32_t> entries,
                     std::optional<Seconds> timeout, Mode mode) {
  const auto make = [](CommunicatorImpl& owner) {
    return std::make_shared<BarrierSubgroups>(owner);
  };
  return parent.barrier_subgroups(make).barrier(entries, timeout, mode);
}

}  // namespace closeranks::internal
