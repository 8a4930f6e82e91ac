#include "lifecycle/elastic_barrier.hpp"

#include <algorithm>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/elastic_table.hpp"
#include "lifecycle/status/status_server.hpp"

namespace closeranks::internal {
namespace {

Roster roster_of(const ElasticTable& table, const Roster& whole) {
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

Work TableGroups::barrier(std::span<const std::int32_t> entries, std::optional<Seconds> timeout,
                          Mode mode) {
  if (timeout) validate_timeout(*timeout);
  std::unique_lock lock(mutex_);
  auto engine = std::ranges::equal(entries, latest_entries_) ? latest_ : nullptr;
  lock.unlock();
  if (!engine) {
    const LifecycleScope scope;
    const Roster& whole = parent_.roster();
    engine = find_or_form(roster_of(ElasticTable::decode(entries, whole.width), whole),
                          timeout.value_or(parent_.health().timeout()));
    const std::lock_guard relock(mutex_);
    latest_entries_.assign(entries.begin(), entries.end());
    latest_ = engine;
  }
  return engine->run({.collective = Collective::barrier, .timeout = timeout}, mode);
}

std::shared_ptr<Engine> TableGroups::find_or_form(const Roster& roster, Seconds timeout) {
  std::unique_lock lock(mutex_);
  Group& group = groups_[roster.id];
  lock.unlock();
  const std::lock_guard forming(group.forming);
  if (group.error) std::rethrow_exception(group.error);
  if (group.engine) return group.engine;
  try {
    const Phase phase("the first barrier with an elastic_info");
    call_the_roll(roster, Patience(timeout));
    auto engine = form(roster, Patience(timeout), parent_.health().timeout(), parent_.isa(),
                       "barrier", &parent_);
    lock.lock();
    return group.engine = std::move(engine);
  } catch (const Error&) {
    group.error = std::current_exception();
    Envoy::get().close(roster.id);
    throw;
  } catch (...) {
    group.error =
        std::make_exception_ptr(Error("the first barrier with this table was interrupted"));
    Envoy::get().close(roster.id);
    throw;
  }
}

// Forming would show only whether a host's leader is missing. An empty parcel says "here", and any
// other why the sender has given up.
void TableGroups::call_the_roll(const Roster& roster, const Patience& patience) const {
  const auto inbox = Inbox::open(roster.id);
  std::vector<ProcessId> processes;
  std::vector<int> absent;
  for (int rank = 0; rank < roster.size(); ++rank) {
    processes.push_back(roster.contacts[rank]->process);
    if (rank != roster.rank) absent.push_back(rank);
  }
  Envoy::get().send(processes, roster.id, {});

  // A rank may have given up and left already. Why it did is then among the parcels that came
  // early.
  const auto delivered = std::make_shared<std::atomic<bool>>(false);
  Envoy::get().tell_council([delivered](Council& /*council*/) {
    *delivered = true;
    Endpoint::get().doorbell().ring(kCallers);
  });

  std::optional<Fault> fault;
  const bool in_time = sleep_until(patience, [&] {
    std::vector<int> lost = absent;
    std::erase_if(lost, [&](int rank) { return !*delivered || !roster.lost(rank); });
    for (const auto& [sender, parcel] : inbox->take_all()) {
      if (!parcel.empty() && !fault) fault = decode_fault(parcel);
      std::erase_if(absent, [&, from = sender](int rank) { return processes[rank] == from; });
    }
    if (!fault && parent_.interrupted()) fault = parent_.health().fault();
    if (!fault && !lost.empty()) {
      fault = {Fault::Kind::lost, roster.ids_of(lost),
               concat("barrier failed: the job has lost ", name_ranks(roster.ids_of(lost)))};
    }
    return absent.empty() || fault || parent_.closed();
  });
  parent_.require_open();
  if (!in_time) {
    fault = {Fault::Kind::timeout, roster.ids_of(absent),
             concat("barrier timed out after ", patience.timeout().count(), " s waiting for ",
                    name_ranks(roster.ids_of(absent)), " to call it with the same elastic_info")};
  }
  if (!fault) return;
  Envoy::get().send(processes, roster.id, encode_fault(*fault));
  std::rethrow_exception(error_for(*fault, "this table works again only after shrink()"));
}

void TableGroups::close(bool failing) {
  std::vector<std::shared_ptr<Engine>> engines;
  std::unique_lock lock(mutex_);
  for (const auto& [id, group] : groups_) {
    if (group.engine) engines.push_back(group.engine);
  }
  lock.unlock();
  for (const auto& engine : engines) engine->close(failing);
}

}  // namespace closeranks::internal
