#include "runtime/two_phase_commit.hpp"

namespace closeranks::internal {

void TwoPhaseCommit::seal(bool has_result) {
  if (has_result) state_.prepare();
  ranks_lost_ = elastic_ && error_state_.fault().kind == Fault::Kind::lost;
  sealed_count_ = static_cast<std::int64_t>(state_.seal());
}

std::optional<std::uint64_t> TwoPhaseCommit::sealed_count() const {
  const std::int64_t count = sealed_count_.load();
  return count < 0 ? std::nullopt : std::optional<std::uint64_t>(count);
}

TwoPhaseCommit::Decision TwoPhaseCommit::decide(bool waited_enough) {
  MembershipHandle& membership = error_state_.membership();
  // A call that is sure to fail waits too if ranks are lost, to learn which; this rank may be one.
  if (!membership.settled() && (state_.in_doubt() || (ranks_lost_ && !waited_enough))) {
    if (!std::exchange(agreement_started_, true)) membership.start_agreement(error_state_.fault());
    return Decision::pending;
  }
  const std::optional<Outcome> outcome = membership.decision_for(rank_);
  if (outcome && state_.committed_by(*outcome)) return Decision::commit;
  undo_.restore();
  return !outcome && state_.in_doubt() ? Decision::unknown : Decision::fail;
}

}  // namespace closeranks::internal
