#include "collectives/runner.hpp"

#include <algorithm>
#include <stdexcept>

#include "collectives/check/mismatch.hpp"
#include "collectives/compressed/algorithms.hpp"
#include "collectives/multihost/algorithms.hpp"
#include "collectives/multihost/header_exchange.hpp"
#include "collectives/multihost/inline_payload.hpp"
#include "collectives/select.hpp"
#include "collectives/shm/algorithms.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {

CollectiveRunner::CollectiveRunner(Slots& slots, NetTransfers& net, const Topology& topology,
                                   const std::vector<int>& members, Isa isa, bool elastic)
    : CollectiveContext(slots, net, topology, members, isa), elastic_(elastic) {
  // Across hosts, a link may still be sending from a slot after its step.
  if (size_ == 2 && !spans_hosts_ && tuning::pairs_trade_slots) slots.trade_slots();
}

bool CollectiveRunner::begin(const ValidatedCall& validated, Undo* undo) {
  validated_ = &validated;
  ++call_number_;
  checked_ = spans_hosts_;
  aux_[rank_] = validated.signature.aux;
  algorithm_ = Algorithm::none;
  if (!rejected()) {
    if (!spans_hosts_) algorithm_ = select_algorithm(call(), topology_, false);
    const bool shm_all_reduce =
        call().collective == Collective::all_reduce && !spans_hosts_ && call().wire == Wire::none;
    buffers_.begin(call(), undo, /*save_in_stages=*/shm_all_reduce);
    prepare_copy_engine();
  }
  if (spans_hosts_) {
    task_ = run_across_hosts(*this);
  } else {
    task_ = call().runs_after_check() ? run_after_check(*this) : start_algorithm();
  }
  return task_.resume();
}

Task CollectiveRunner::start_algorithm() {
  using enum Algorithm;
  switch (algorithm_) {
    case none:  // A rejected call still takes its step.
    case shm_barrier:
      return shm::barrier(*this);
    case custom:
      return call().custom->run(*this, largest_aux_);
    case shm_one_shot:
      return shm::reduce_one_shot(*this);
    case shm_two_shot:
      return shm::reduce_two_shot(*this);
    case shm_reduce_scatter:
      return shm::reduce_scatter(*this);
    case shm_broadcast:
    case shm_all_gather:
      return shm::all_gather(*this);
    case shm_all_to_all:
      return shm::all_to_all(*this);
    case hierarchical_all_reduce:
      return multihost::all_reduce(*this);
    case hierarchical_reduce:
    case hierarchical_reduce_scatter:
      return multihost::reduce_scatter(*this);
    case hierarchical_all_gather:
      return multihost::all_gather(*this, topology_.hosts());
    case tree_broadcast:
      return multihost::all_gather(*this, kTreeFanOut);
    case chain_broadcast:
      return multihost::all_gather(*this, kChainFanOut);
    case direct_all_to_all:
      return multihost::all_to_all(*this, largest_on_host_);
    case compressed_all_reduce:
      return compressed::all_reduce(*this);
    case compressed_reduce_scatter:
      return compressed::reduce_scatter(*this);
    case compressed_all_gather:
      return compressed::all_gather(*this, topology_.hosts());
    case compressed_broadcast:
      return compressed::all_gather(*this, kTreeFanOut);
    case compressed_chain_broadcast:
      return compressed::all_gather(*this, kChainFanOut);
    case compressed_all_to_all:
      return compressed::all_to_all(*this);
    case fast_path:
    case bruck_barrier:
    case bruck_inline:
      break;
  }
  throw std::logic_error("the algorithm ends with the check, and has nothing to start");
}

// These algorithms allocate as they go. With a step after them, a rank that runs out of memory
// knows that no other has committed the call.
Task CollectiveRunner::run_after_check(CollectiveRunner& runner) {
  co_await runner.step();
  runner.last_step_due_ = runner.elastic_;
  co_await runner.start_algorithm();
  if (std::exchange(runner.last_step_due_, false)) co_await runner.step();
}

Task CollectiveRunner::run_across_hosts(CollectiveRunner& runner) {
  Headers headers;
  co_await exchange_headers(runner, headers);
  if (!headers.agree) co_await report_mismatch(runner);
  runner.largest_aux_ = headers.largest_aux;
  runner.largest_on_host_ = headers.largest_aux_on_host;
  runner.algorithm_ = select_algorithm(runner.call(), runner.topology_, headers.all_inline);
  if (runner.algorithm_ == Algorithm::bruck_inline) {
    unload_inline_payloads(runner, headers.payloads.by_host);
  } else if (runner.algorithm_ != Algorithm::bruck_barrier) {
    co_await runner.start_algorithm();
    // A host's ranks end together, so one that exits leaves no local peer waiting on the network.
    runner.net_.need_everything();
    co_await runner.net_.arrival();
    co_await runner.step();
  }
}

void CollectiveRunner::prepare_copy_engine() {
  const bool in_place = call().traits().input == call().traits().output && !inputs().empty() &&
                        !outputs().empty() && inputs()[0].same_as(outputs()[0]);
  copy_engine_.begin(total_bytes(inputs()), total_bytes(outputs()), in_place, validated_->blocking);
}

void CollectiveRunner::begin_commit_barrier() { task_ = barrier_across_hosts(*this); }

bool CollectiveRunner::resume() {
  if (!std::exchange(checked_, true) && !check_on_host()) {
    algorithm_ = Algorithm::none;
    task_ = report_mismatch(*this);
  }
  return task_.resume();
}

bool CollectiveRunner::check_on_host() {
  const bool agree = all_agree(slots_, validated_->signature,
                               [&](int rank, std::uint64_t aux) { aux_[rank] = aux; });
  largest_aux_ = std::ranges::max(aux_);
  return agree;
}

// The links let go first, since they may be using memory that belongs to the task.
void CollectiveRunner::end(bool sound) {
  if (spans_hosts_) net_.release(!sound);
  task_ = {};
  last_step_due_ = false;
  buffers_.end();
}

std::vector<int> CollectiveRunner::awaited() const {
  std::vector<int> ranks = net_.awaited();
  for (const int local : slots_.absent()) ranks.push_back(topology_.host_ranks()[local]);
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace closeranks::internal
