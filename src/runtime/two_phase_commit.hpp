#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "collectives/undo.hpp"
#include "control/error_state.hpp"
#include "membership/commit_state.hpp"

namespace closeranks::internal {

/// The commit decision of a communicator's collectives, as one rank takes it.
///
/// On an elastic communicator a rank *prepares* a call once it has the result, and *commits* once
/// it knows that all ranks have prepared. Across hosts that takes a vote. On one host the last step
/// is the vote: if all ranks have published the step before any fault is posted, each will find it.
/// After a fault the survivors agree on the decision. Callers hold the queue's lock.
class TwoPhaseCommit {
 public:
  enum class Next : std::uint8_t { commit, vote, stop };
  enum class Decision : std::uint8_t {
    pending,
    commit,
    fail,
    unknown,  ///< The survivors went on without this rank, and may have committed.
  };

  TwoPhaseCommit(const Group& group, ErrorState& error_state)
      : elastic_(group.elastic), rank_(group.rank), error_state_(error_state) {}

  /// Takes the inputs that the call overwrites. Null unless the communicator is elastic.
  Undo* undo() { return elastic_ ? &undo_ : nullptr; }
  /// The call has its result, or its vote has ended.
  Next prepare(bool spans_hosts) {
    if (!elastic_ || state_.in_doubt()) return Next::commit;
    state_.prepare();
    if (spans_hosts) return Next::vote;
    return error_state_.broken() ? Next::stop : Next::commit;
  }
  bool voting() const { return state_.in_doubt(); }
  void commit() {
    state_.commit();
    undo_.forget();
  }
  /// For a call that overwrote nothing before all ranks had published their only step.
  void commit_fast_path() { state_.commit(); }

  /// After a fault: no further call is prepared, except the current one if it `has_result`.
  void seal(bool has_result);
  bool sealed() const { return state_.sealed(); }
  /// The count of prepared calls, for the agreement. This alone needs no lock.
  std::optional<std::uint64_t> sealed_count() const;
  /// For the first pending call, once sealed. Unless it is pending or committed, the call's inputs
  /// are back.
  Decision decide(bool waited_enough);

 private:
  const bool elastic_;
  const int rank_;
  ErrorState& error_state_;
  CommitState state_;
  Undo undo_;
  std::atomic<std::int64_t> sealed_count_{-1};
  bool ranks_lost_ = false;  ///< Whether the fault was a loss of ranks.
  bool agreement_started_ = false;
};

}  // namespace closeranks::internal
