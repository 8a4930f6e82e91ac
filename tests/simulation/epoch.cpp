#include "epoch.hpp"

#include <algorithm>
#include <utility>

namespace closeranks::internal::simulation {

Epoch::Epoch(Stage& stage, const std::vector<int>& processes) : stage_(stage) {
  members.reserve(processes.size());
  for (const int process : processes) members.push_back({process});
}

std::vector<int> Epoch::processes() const {
  std::vector<int> all;
  all.reserve(members.size());
  for (const Member& member : members) all.push_back(member.process);
  return all;
}

// Data ignores partitions. That allows every order of events that a real network would, and more.
Time Epoch::draw_learning_time() {
  return stage_.now + stage_.random.below(stage_.scenario.limit / 5);
}

void Epoch::spread_news() {
  for (Member& member : members) {
    member.learns_at = draw_learning_time();
    stage_.wake(member.process, member.learns_at);
  }
}

void Epoch::enter() {
  if (++entries_ % size() == 0) spread_news();
}

void Epoch::prepare(int rank) {
  ++members[rank].prepared;
  if (++preparations_ % size() == 0) spread_news();
}

void Epoch::commit(std::uint64_t call) {
  stage_.tally.count(Path::call, call > most_committed_);
  most_committed_ = std::max(most_committed_, call);
  if (++commits_ % size() == 0) last_worked_ = stage_.now;
  check_no_committed_call_failed();
}

void Epoch::post_flag() {
  if (std::exchange(flagged_, true)) return;
  for (Member& member : members) {
    member.sees_flag_at = draw_learning_time();
    stage_.wake(member.process, member.sees_flag_at);
  }
}

void Epoch::record(Round round, const Outcome& outcome) {
  std::optional<Outcome>& known = outcomes_[static_cast<std::size_t>(round)];
  if (known) {
    demand(*known == outcome, round == Round::commit ? "two commit decisions in one epoch"
                                                     : "two memberships for one epoch");
    return;
  }
  known = outcome;
  const std::optional<Outcome>& decision = outcomes_[static_cast<std::size_t>(Round::commit)];
  for (const int rank : outcome.members) {
    if (round == Round::commit) {
      demand(members[rank].prepared >= outcome.committed, "a survivor lacks a committed call");
    } else {
      demand(members[rank].asked_to_shrink, "a member of the next epoch never asked for it");
      demand(!decision || std::ranges::binary_search(decision->members, rank),
             "a member of the next epoch did not take the commit decision");
    }
  }
}

void Epoch::settle(std::uint64_t succeeded) {
  demand(succeeded_.value_or(succeeded) == succeeded, "survivors differ on a call");
  succeeded_ = succeeded;
  check_no_committed_call_failed();
}

void Epoch::check_no_committed_call_failed() const {
  demand(succeeded_.value_or(most_committed_) >= most_committed_,
         "a survivor failed a call that another rank committed");
}

}  // namespace closeranks::internal::simulation
