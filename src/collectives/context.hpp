#pragma once

#include <algorithm>
#include <coroutine>
#include <cstddef>
#include <memory>
#include <vector>

#include "base/region.hpp"
#include "collectives/check/signature.hpp"
#include "collectives/multihost/net_transfers.hpp"
#include "collectives/shm/adaptive_copy.hpp"
#include "collectives/shm/copy_engine.hpp"
#include "collectives/task.hpp"
#include "collectives/topology.hpp"
#include "collectives/undo.hpp"
#include "transport/shm/slots.hpp"

namespace closeranks::internal {

class Partials;

/// Runs a communicator's collectives, one at a time, and gives their algorithms what they need.
///
/// Every call starts with a step, which may carry data, and writes no output before the signatures
/// have been compared. So ranks that disagree have still moved in lockstep. On one host they are
/// compared here, after that step; across hosts run_across_hosts() does it.
class CollectiveContext {
 public:
  CollectiveContext(Slots& slots, NetTransfers& net, const Topology& topology,
                    const std::vector<int>& members, Isa isa, bool elastic);

  /// Runs the call up to its first wait. `validated` must stay in place until the call ends.
  /// This and resume() return true if the call has finished instead, and may throw Mismatch.
  /// `undo`, if not null, gets what the call may overwrite of its inputs.
  bool begin(const ValidatedCall& validated, Undo* undo);
  /// Sets up a barrier that belongs to the call that has just ended, for resume(). Only across
  /// hosts.
  void begin_commit_barrier();
  bool running() const { return static_cast<bool>(task_); }
  bool can_resume() { return slots_.all_arrived() && (!spans_hosts_ || net_.satisfied()); }
  bool resume();
  /// Forgets the call. Unless it was `sound`, no further call is possible.
  void end(bool sound);

  /// Between calls.
  void free_memory();
  /// On one host: whether the call that is running has a step to come, without which no rank can
  /// end it.
  bool last_step_due() const { return last_step_due_; }

  bool spans_hosts() const { return spans_hosts_; }
  /// Counts from 1. On one host it differs among ranks, as the FastPath does not count.
  std::uint64_t call_number() const { return call_number_; }
  /// The ranks for which the call is waiting.
  std::vector<int> awaited() const;

  // For algorithms.
  Slots& slots() const { return slots_; }
  CopyEngine& copy_engine() { return copy_engine_; }
  AdaptiveCopy& adaptive_copy() { return adaptive_copy_; }
  NetTransfers& net() const { return net_; }
  const Topology& topology() const { return topology_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  int member(int rank) const { return members_[rank]; }
  Isa isa() const { return isa_; }
  const ValidatedCall& validated() const { return *validated_; }
  const Call& call() const { return validated_->call; }
  bool rejected() const { return !validated_->rejection.empty(); }
  ReduceKernel kernel() const { return validated_->kernel; }
  /// One region for an array, one per rank for pieces, none for a side that this rank lacks.
  const std::vector<Region>& inputs() const { return inputs_; }
  const std::vector<Region>& outputs() const { return outputs_; }
  /// On one host: Signature::aux of any rank. Others' are known after the first step.
  std::uint64_t aux(int rank) const { return aux_[rank]; }
  /// The largest of them, which for a call that does not reduce is the longest piece.
  std::uint64_t largest_aux() const { return std::ranges::max(aux_); }
  /// Room for one pointer and one factor per rank.
  const std::byte** sources() { return sources_.data(); }
  double* factors() { return factors_.data(); }
  /// Memory that is kept from call to call. Growing it moves it.
  std::byte* scratch(std::size_t bytes);
  std::byte* encoded_scratch(std::size_t bytes);
  std::shared_ptr<Partials>& partials() { return partials_; }
  /// reduce_array() must call this before it writes any of the output's first `bytes`.
  void save_output(std::size_t bytes) {
    if (staged_undo_ != nullptr) staged_undo_->save_promised(bytes);
  }
  /// For an algorithm that does not keep reads ahead of writes.
  void copy_inputs_that_outputs_reuse();

  struct Step : std::suspend_always {
    bool await_ready() const { return alone; }
    bool alone;
  };
  /// To be awaited: publishes this rank's slot, and goes on when its whole host has.
  Step step() {
    const Signature& signature = validated_->signature;
    return step_with(signature.digest, signature.checksum, signature.aux);
  }
  Step step_with(std::uint64_t first, std::uint64_t second = 0, std::uint64_t third = 0) {
    slots_.publish({first, second, third});
    return {{}, spans_hosts_ && slots_.size() == 1};
  }

 private:
  friend struct Task::promise_type;

  static Task choose_algorithm(CollectiveContext& context);
  static Task meet_and_run(CollectiveContext& context);
  bool all_agree();
  void prepare_copy_engine();
  void save_inputs_at_risk(Undo& undo);
  template <class Harmless>
  void copy_inputs_unless(Harmless&& harmless);

  Slots& slots_;
  NetTransfers& net_;
  const Topology& topology_;
  const std::vector<int>& members_;
  int rank_;
  int size_;
  bool spans_hosts_;
  Isa isa_;
  bool elastic_;
  bool last_step_due_ = false;
  const ValidatedCall* validated_ = nullptr;
  std::uint64_t call_number_ = 0;
  bool checked_ = false;
  std::vector<Region> inputs_;
  std::vector<Region> outputs_;
  std::vector<std::uint64_t> aux_;
  std::vector<const std::byte*> sources_;
  std::vector<double> factors_;
  CopyEngine copy_engine_;
  AdaptiveCopy adaptive_copy_;
  Undo* staged_undo_ = nullptr;
  Bytes input_copy_;
  Bytes staging_;
  Bytes encoded_scratch_;
  std::shared_ptr<Partials> partials_;
  std::vector<std::max_align_t> frame_;
  Task task_;
};

}  // namespace closeranks::internal
