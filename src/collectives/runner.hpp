#pragma once

#include <vector>

#include "collectives/context.hpp"

namespace closeranks::internal {

/// Runs a communicator's collectives, one at a time: checks each call against the other ranks',
/// and starts and resumes the algorithm that select.cpp names.
///
/// Every call starts with a step, which may carry data, and writes no output before the signatures
/// have been compared. So ranks that disagree have still moved in lockstep. On one host resume()
/// compares them, after that step; across hosts exchange_headers() does.
class CollectiveRunner final : public CollectiveContext {
 public:
  CollectiveRunner(Slots& slots, NetTransfers& net, const Topology& topology,
                   const std::vector<int>& members, Isa isa, bool elastic);

  /// Runs the call up to its first wait. `validated` must stay in place until the call ends.
  /// begin() and resume() return true if the call has finished instead, and may throw Mismatch.
  /// `undo`, if not null, gets what the call may overwrite of its inputs.
  bool begin(const ValidatedCall& validated, Undo* undo);
  /// Across hosts: sets up the barrier that commits the call that has just ended, for resume().
  void begin_commit_barrier();
  bool running() const { return static_cast<bool>(task_); }
  bool can_resume() { return slots_.all_arrived() && (!spans_hosts_ || net_.satisfied()); }
  bool resume();
  /// Forgets the call. Unless it was `sound`, no further call is possible.
  void end(bool sound);

  /// Between calls.
  void free_memory() { kept_.clear(); }
  /// On one host: whether the running call has a step to come, without which no rank can end it.
  bool last_step_due() const { return last_step_due_; }
  /// The ranks for which the call is waiting.
  std::vector<int> awaited() const;

 private:
  static Task run_after_check(CollectiveRunner& runner);
  static Task run_across_hosts(CollectiveRunner& runner);
  Task start_algorithm();
  void prepare_copy_engine();
  bool check_on_host();

  bool elastic_;
  bool checked_ = false;
  bool last_step_due_ = false;
  std::size_t largest_on_host_ = 0;  ///< As largest_aux(), among the ranks of this host.
  Task task_;
};

}  // namespace closeranks::internal
