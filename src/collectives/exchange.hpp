#pragma once

#include <coroutine>
#include <cstddef>
#include <memory>
#include <vector>

#include "base/region.hpp"
#include "collectives/signature.hpp"
#include "collectives/task.hpp"
#include "transport/slots.hpp"

namespace closeranks::internal {

/// Runs a communicator's collectives, one at a time, and gives their algorithms what they need.
///
/// Every algorithm starts with a step, which may carry data, and writes no output before it. The
/// signatures are compared in that step, so ranks that disagree have still moved in lockstep.
class Exchange {
 public:
  Exchange(Slots& slots, const std::vector<int>& members);

  /// Runs the call up to its first step. `signed_call` must stay in place until the call ends.
  void begin(const SignedCall& signed_call);
  bool running() const { return static_cast<bool>(task_); }
  bool can_resume() { return slots_.all_arrived(); }
  /// Runs up to the next step. True if the call has finished instead. May throw Mismatch.
  bool resume();
  /// Forgets the call, which has failed.
  void abandon();

  // For algorithms.
  Slots& slots() { return slots_; }
  int rank() const { return slots_.rank(); }
  int size() const { return slots_.size(); }
  const Call& call() const { return signed_call_->call; }
  ReduceKernel kernel() const { return signed_call_->kernel; }
  /// One region for an array, one per rank for pieces, none for a side that this rank lacks.
  const std::vector<Region>& inputs() const { return inputs_; }
  const std::vector<Region>& outputs() const { return outputs_; }
  /// Signature::note of any rank. Others' are known after the first step.
  std::uint64_t note(int rank) const { return notes_[rank]; }
  /// Room for one pointer and one factor per rank.
  const std::byte** sources() { return sources_.data(); }
  double* factors() { return factors_.data(); }

  /// To be awaited: publishes this rank's slot, and goes on when all ranks have published theirs.
  std::suspend_always step() {
    const Signature& signature = signed_call_->signature;
    slots_.publish({signature.common, signature.balance, signature.note});
    return {};
  }

 private:
  friend struct Task::promise_type;

  bool all_agree();
  void copy_inputs_if_at_risk();
  static Task report_mismatch(Exchange& exchange);

  Slots& slots_;
  const std::vector<int>& members_;
  const SignedCall* signed_call_ = nullptr;
  bool checked_ = false;
  std::vector<Region> inputs_;
  std::vector<Region> outputs_;
  std::vector<std::uint64_t> notes_;
  std::vector<const std::byte*> sources_;
  std::vector<double> factors_;
  std::vector<std::byte> input_copy_;
  std::vector<std::max_align_t> frame_;
  Task task_;
};

}  // namespace closeranks::internal
