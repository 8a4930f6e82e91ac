#include "rank.hpp"

#include <algorithm>
#include <utility>

namespace closeranks::internal::simulation {

void Group::record_successor(Stage& stage, std::uint64_t before,
                             const std::vector<int>& processes) {
  if (before + 1 < epochs.size()) {
    return demand(epochs[before + 1].processes() == processes, "two memberships for one epoch");
  }
  stage.trace("epoch ", number, ".", before + 1, " has processes ", processes);
  epochs.emplace_back(stage, processes);
  Tally& tally = stage.tally;
  tally.count(Path::epoch);
  tally.count(Path::third_epoch, before >= 1);
  tally.count(Path::sole_survivor, processes.size() == 1);
  tally.count(Path::non_elastic_epoch, !plan.elastic);
  tally.count(Path::second_group_epoch, number != 0);
}

Rank::Rank(Stage& stage, Group& group, const Control& control, int process)
    : stage_(stage),
      group_(group),
      protocol_(control.protocol),
      table_(control.table),
      transport_(control.transport),
      process_(process),
      phase_(group.plan.newcomer == process ? Phase::joining : Phase::connecting) {}

void Rank::take_grant(std::uint64_t epoch_number) {
  if (phase_ == Phase::joining) {
    epoch_number_ = epoch_number;
    move_to(Phase::computing, soon());
  } else if (epoch_ == nullptr && phase_ == Phase::out) {
    table_.close({group_.number, epoch_number});
  }
}

bool Rank::due(Time time) {
  if (stage_.now < time) stage_.wake(process_, time);
  return stage_.now >= time;
}

Time Rank::soon() {
  if (stage_.random.one_in(2)) return stage_.now;
  return stage_.now + stage_.random.below(stage_.scenario.limit / 8);
}

void Rank::move_to(Phase phase, Time not_before) {
  phase_ = phase;
  not_before_ = not_before;
}

void Rank::step(TimePoint clock) {
  if (phase_ == Phase::out || phase_ == Phase::joining) return;
  clock_ = clock;
  if (epoch_ == nullptr) open();
  if (phase_ == Phase::shrinking && recovery().successor && !recovery().evicted) {
    if (!std::exchange(saw_successor_, true)) not_before_ = soon();
    if (due(not_before_)) go_on();
  }
  if (recovery().evicted) return leave_evicted();
  if (phase_ == Phase::connecting) connect();
  if (phase_ > Phase::connecting && phase_ < Phase::stopped) {
    while (run_call()) continue;
    if (seal_at_ == kForever && notices_fault()) {
      epoch_->post_flag();
      seal_at_ = soon();
    }
    if (due(seal_at_)) seal();
  }
  if (phase_ != Phase::stopped && phase_ != Phase::shrinking) return;
  take_decision();
  if (group_.plan.elastic && commit_state_.in_doubt() && !took_decision_) return;
  if (recovery().decision && commit_state_.committed_by(*recovery().decision) &&
      grows_in(committed_ + 1) && !epoch_->newcomer_unfit) {
    stage_.tally.count(Path::grown_by_decision);
    stage_.wake(process_, stage_.now);
    grow();
  } else if (phase_ == Phase::stopped) {
    if (due(std::max(not_before_, stage_.late_until[process_]))) ask_to_shrink();
  } else if (stage_.scenario.exclusions && !recovery().successor && due(deadline_)) {
    ask_to_shrink();
  }
}

void Rank::open() {
  epoch_ = &group_.epochs[epoch_number_];
  Participants participants{};
  for (const Epoch::Member& member : epoch_->members) {
    if (member.process == process_) {
      rank_ = participants.rank = participants.size();
    } else {
      protocol_.detector().watch(member.process, clock_);
    }
    participants.processes.push_back(member.process);
    participants.ids.push_back(stage_.scenario.processes[member.process].id);
  }
  communicator_ = std::make_shared<Communicator>();
  table_.open(id(), participants, group_.plan.elastic, communicator_);
  stage_.tally.count(Path::unclaimed_epoch_agreed, recovery().agreement_started);
  alerted_ = true;
}

void Rank::connect() {
  if (lost_a_member()) return close();
  const auto reached = [this](const Epoch::Member& member) {
    return member.process == process_ || protocol_.detector().has_answered(member.process);
  };
  if (std::ranges::all_of(epoch_->members, reached)) move_to(Phase::computing, soon());
}

bool Rank::lost_a_member() const {
  const FailureDetector& detector = protocol_.detector();
  return std::ranges::any_of(epoch_->members, [&](const Epoch::Member& member) {
    return detector.dead(member.process) || detector.silent(member.process);
  });
}

bool Rank::notices_fault() {
  if (recovery().agreement_started || (std::exchange(alerted_, false) && lost_a_member()))
    return true;
  // Across hosts, an elastic group has only the membership protocol to spread the word.
  const bool shares_faults = group_.plan.one_host || !group_.plan.elastic;
  if (shares_faults && due(epoch_->members[rank_].sees_flag_at)) return true;
  const bool timed_out = phase_ != Phase::computing && due(deadline_);
  stage_.tally.count(Path::timeout, timed_out);
  return timed_out;
}

bool Rank::run_call() {
  const std::uint64_t call = committed_ + 1;
  const Time learns_at = epoch_->members[rank_].learns_at;
  if (phase_ == Phase::computing) {
    if (recovery().agreement_started || recovery().evicted ||
        !due(std::max(not_before_, stage_.late_until[process_])) ||
        (grows_in(call) && !probe_newcomer())) {
      return false;
    }
    phase_ = Phase::entered;
    deadline_ = stage_.now + stage_.scenario.processes[process_].call_timeout;
    epoch_->enter();
  } else if (phase_ == Phase::entered) {
    if (!epoch_->all_entered(call) || !due(learns_at)) return false;
    if (group_.plan.one_host) {
      move_to(Phase::saw_all_published, soon());
    } else {
      prepare();
      phase_ = Phase::prepared;
    }
  } else if (phase_ == Phase::saw_all_published) {
    if (!due(not_before_) || epoch_->flagged()) return false;
    prepare();
    commit();
  } else {
    if (!epoch_->all_prepared(call) || !due(learns_at)) return false;
    commit();
  }
  return true;
}

void Rank::prepare() {
  commit_state_.prepare();
  epoch_->prepare(rank_);
}

void Rank::commit() {
  commit_state_.commit();
  epoch_->commit(++committed_);
  move_to(Phase::computing, soon());
  if (grows_in(committed_) && !epoch_->newcomer_unfit) grow();
}

void Rank::seal() {
  if (group_.plan.one_host && epoch_->all_entered(committed_ + 1)) {
    stage_.tally.count(Path::prepared_while_sealing);
    prepare();
  }
  const std::uint64_t prepared = commit_state_.seal();
  stage_.trace("process ", process_, " seals ", group_.number, ".", epoch_number_, " as rank ",
               rank_, ", committed ", committed_, ", prepared ", prepared);
  move_to(Phase::stopped, soon());
  if (!group_.plan.elastic) return;
  protocol_.start_agreement(id(), "fault");
  if (abstaining_) protocol_.seal(id(), std::nullopt);
  communicator_->sealed_count = prepared;
  stage_.tally.count(Path::abstained, abstaining_);
}

void Rank::take_decision() {
  if (!recovery().decision || std::exchange(took_decision_, true)) return;
  const bool upheld = commit_state_.committed_by(*recovery().decision);
  stage_.tally.count(upheld ? Path::doubt_upheld : Path::doubt_rolled_back,
                     commit_state_.in_doubt());
  epoch_->settle(committed_ + (upheld ? 1 : 0));
}

void Rank::ask_to_shrink() {
  Random& random = stage_.random;
  std::vector<int> excluded;
  if (stage_.scenario.exclusions && random.one_in(2)) {
    excluded = recovery().awaited;
    std::erase_if(excluded, [this](int rank) {
      return stage_.late_until[epoch_->members[rank].process] <= stage_.now;
    });
    if (random.one_in(4 * epoch_->size())) excluded.push_back(random.below(epoch_->size()));
  }
  for (const int rank : excluded) group_.excluded[epoch_->members[rank].process] = true;
  stage_.trace("process ", process_, " asks to shrink ", group_.number, ".", epoch_number_,
               " without ranks ", excluded);
  stage_.tally.count(Path::late_rank_kept, phase_ == Phase::stopped && !group_.excluded[process_] &&
                                               stage_.late_until[process_] > not_before_);
  epoch_->members[rank_].asked_to_shrink = true;
  protocol_.ask_to_shrink(id(), excluded);
  phase_ = Phase::shrinking;
  deadline_ = stage_.now + stage_.scenario.limit / 2;
  if (stage_.scenario.exclusions) stage_.wake(process_, deadline_);
}

void Rank::go_on() {
  take_decision();
  const GroupId old = id();
  ++epoch_number_;
  open();
  table_.close(old);
  committed_ = 0;
  commit_state_ = {};
  took_decision_ = saw_successor_ = false;
  seal_at_ = probe_until_ = kForever;
  move_to(Phase::computing, soon());
}

bool Rank::grows_in(std::uint64_t call) const {
  return call == group_.plan.grow_call && epoch_number_ < group_.grown_epoch.value_or(UINT64_MAX);
}

/// False while it is too early to say whether the newcomer answers.
bool Rank::probe_newcomer() {
  const int newcomer = group_.plan.newcomer.value();
  if (probe_until_ == kForever) {
    probe_until_ = stage_.now + stage_.scenario.limit;
    protocol_.detector().watch(newcomer, clock_);
  }
  if (protocol_.detector().has_answered(newcomer)) return true;
  epoch_->newcomer_unfit |= due(probe_until_);
  return stage_.now >= probe_until_;
}

void Rank::grow() {
  std::vector<int> processes = epoch_->processes();
  processes.push_back(group_.plan.newcomer.value());
  stage_.tally.count(Path::grown_epoch, !group_.grown_epoch);
  group_.grown_epoch = epoch_number_ + 1;
  group_.record_successor(stage_, epoch_number_, processes);
  Bytes grant{kGrant};
  put(grant, epoch_number_ + 1);
  transport_.send(processes.back(), grant, stage_.now);
  go_on();
}

void Rank::leave_evicted() {
  stage_.trace("process ", process_, " is evicted from ", group_.number, ".", epoch_number_);
  const auto lacks_us = [this](const std::optional<Outcome>& outcome) {
    return outcome && !std::ranges::binary_search(outcome->members, rank_);
  };
  const bool defeated = !lacks_us(recovery().decision) && !lacks_us(recovery().successor);
  const bool by_request = abstaining_ || group_.excluded[process_];
  demand(by_request || group_.plan.fates[process_] != Fate::stays,
         "a rank was evicted without cause");

  Tally& tally = stage_.tally;
  const Scenario::Theme theme = stage_.scenario.theme;
  tally.count(Path::defeat, defeated);
  tally.count(Path::voted_out, !defeated && !by_request);
  tally.count(Path::excluded, !defeated && group_.excluded[process_]);
  tally.count(Path::minority_evicted, theme == Scenario::Theme::partition);
  tally.count(Path::sleeper_defeated,
              theme == Scenario::Theme::sleepers && defeated && group_.epochs.size() > 1);
  evicted_ = true;
  phase_ = Phase::out;
  // Nobody may depend on an evicted rank to close.
  if (stage_.random.one_in(2)) table_.close(id());
}

void Rank::close() {
  // A program cannot close in the middle of grow().
  if (phase_ == Phase::out || (grows_in(committed_ + 1) && phase_ > Phase::computing)) return;
  stage_.trace("process ", process_, " closes ", group_.number, ".", epoch_number_);
  if (phase_ != Phase::joining) table_.close(id());
  phase_ = Phase::out;
}

void Rank::check_fate() const {
  demand(evicted_ || group_.plan.fates[process_] != Fate::evicted, "the wrong side went on");
}

}  // namespace closeranks::internal::simulation
