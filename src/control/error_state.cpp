#include "control/error_state.hpp"

#include <algorithm>
#include <cerrno>

#include "base/descriptor_limit.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "platform/launcher_link.hpp"

namespace closeranks::internal {

ErrorState::ErrorState(const Group& group, const Topology& topology, Segment& segment,
                       std::chrono::duration<double> timeout)
    : segment_(segment),
      group_(group),
      topology_(topology),
      timeout_(timeout),
      membership_(group.id) {
  if (topology.hosts() > 1) propagator_.emplace(group, topology, segment.control_block);
}

std::exception_ptr error_for(const Fault& fault, const std::string& consequence) {
  const std::string message = concat(fault.message, "; ", consequence);
  switch (fault.kind) {
    case Fault::Kind::lost:
      return std::make_exception_ptr(RankFailure(message, fault.members));
    case Fault::Kind::timeout:
      return std::make_exception_ptr(Timeout(message, fault.members));
    case Fault::Kind::other:
      break;
  }
  return std::make_exception_ptr(Error(message, fault.members));
}

std::exception_ptr ErrorState::eviction() const {
  const RecoveryState recovery = membership_.recovery();
  const auto& outcome = recovery.successor ? recovery.successor : recovery.decision;
  const bool outvoted = outcome && !std::ranges::binary_search(outcome->members, group_.rank);
  return std::make_exception_ptr(
      Evicted(concat(name({group_.rank}), " is evicted: ",
                     outvoted ? "the others go on without it"
                              : "it lost touch with a quorum of the members",
                     " (", fault().message, ")"),
              ids_of({group_.rank})));
}

std::exception_ptr ErrorState::error() const {
  Fault cause = fault();
  const RecoveryState recovery = membership_.recovery();
  if (membership_.evicted()) {
    // A lost quorum in a subgroup does not evict this rank from the job.
    const bool only_outnumbered =
        !recovery.decision && !recovery.successor && !group_.is_root &&
        std::ranges::count(cause.members, group_.members[group_.rank]) == 0;
    if (!only_outnumbered) return eviction();
  }
  std::vector<int> lost;
  for (int rank = 0; recovery.decision && rank < group_.size(); ++rank) {
    if (!std::ranges::binary_search(recovery.decision->members, rank)) lost.push_back(rank);
  }
  if (cause.kind == Fault::Kind::lost && !lost.empty() && ids_of(lost) != cause.members) {
    cause.members = ids_of(lost);
    cause.message += concat("; the survivors have lost ", name(lost));
  }
  return error_for(cause, "the communicator is broken");
}

bool ErrorState::gone(int rank) const { return group_.lost(rank) || has_left(rank); }

bool ErrorState::has_left(int rank) const {
  return group_.links[rank] ? propagator_->has_left(rank)
                            : segment_.control_block.has_left(topology_.local_rank_of(rank));
}

std::string ErrorState::link_trouble(const std::vector<int>& ranks) const {
  for (const int rank : ranks) {
    const auto& link = group_.links[rank];
    const std::string trouble = link ? link->trouble() : "";
    if (trouble.empty()) continue;
    return link->description().empty()
               ? concat(" (no link to rank ", rank, ": ", trouble, ")")
               : concat(" (the link to rank ", rank, " is down: ", trouble, ")");
  }
  return "";
}

std::vector<int> ErrorState::all_gone() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (gone(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void ErrorState::ping(const std::vector<int>& ranks) const {
  for (const int rank : ranks) MembershipHandle::ping(group_.liveness[rank]->process);
}

std::vector<int> ErrorState::quiet_since(TimePoint since, std::vector<int> ranks) const {
  std::erase_if(ranks, [&](int rank) { return group_.liveness[rank]->heard_at.load() >= since; });
  return ranks;
}

void ErrorState::report_gone(const std::vector<int>& ranks, const char* during) {
  for (const int rank : ranks) {
    const auto& link = group_.links[rank];
    if (link && link->failed_here()) {
      return report_own(
          concat("failed in ", during, ", on its link to ", name({rank}), ": ", link->trouble()));
    }
  }
  // Silence may be this rank's own trouble, so only an agreement can blame others for it.
  std::vector<int> certain = ranks;
  std::erase_if(certain, [this](int rank) { return !group_.died(rank) && !has_left(rank); });
  if (!certain.empty()) tell_launcher_of_loss(ids_of(certain));
  // A remote rank that failed because of another has said so before it went.
  if (const auto earlier = propagator_ ? propagator_->catch_up() : std::nullopt)
    return report(*earlier);
  std::vector<int> died;
  std::vector<int> left;
  std::vector<int> silent;
  for (const int rank : ranks) {
    (has_left(rank) ? left : group_.died(rank) ? died : silent).push_back(rank);
  }
  std::vector<std::string> causes;
  if (!died.empty()) {
    // A rank that closes says so only over the links that it has.
    const auto& link = group_.links[died.front()];
    const bool untold = link && link->description().empty();
    causes.push_back(
        concat(name(died), " died or exited", untold ? ", or closed its last communicator" : ""));
  }
  if (!left.empty()) causes.push_back(concat(name(left), " closed the communicator"));
  if (!silent.empty()) {
    causes.push_back(concat(name(silent), " gave no sign of life within CLOSERANKS_HEARTBEAT",
                            link_trouble(silent)));
  }
  report({Fault::Kind::lost, ids_of(ranks), concat(during, " failed: ", join(causes, " and "))});
}

void ErrorState::report_timeout(const std::vector<int>& absent, const char* during,
                                std::chrono::duration<double> waited) {
  report({Fault::Kind::timeout, ids_of(absent),
          concat(during, " timed out after ", waited.count(), " s waiting for ", name(absent),
                 link_trouble(absent))});
}

void ErrorState::report_unlinked(const std::vector<int>& awaited, const char* during) {
  for (const int rank : awaited) {
    if (!group_.links[rank] || group_.links[rank]->state() >= Link::State::open) continue;
    return report_own(concat("failed in ", during, ": it has no descriptor left for a link to ",
                             name({rank}), descriptor_advice(EMFILE)));
  }
}

void ErrorState::report_own(const std::string& what) {
  const std::vector<int> self{group_.rank};
  report({Fault::Kind::other, ids_of(self), concat(name(self), " ", what)});
}

std::string ErrorState::name(const std::vector<int>& ranks) const {
  const std::vector<int> ids = ids_of(ranks);
  if (ids == ranks) return name_ranks(ranks);
  return concat(name_ranks(ranks), " (", name_ranks(ids), " of the job)");
}

std::vector<int> ErrorState::ids_of(std::vector<int> ranks) const {
  return group_.ids_of(std::move(ranks));
}

void ErrorState::report(const Fault& fault) {
  segment_.control_block.post_fault(fault);
  if (propagator_) propagator_->progress();
}

}  // namespace closeranks::internal
