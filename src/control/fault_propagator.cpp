#include "control/fault_propagator.hpp"

#include <thread>

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToAnswer{2};
constexpr std::chrono::seconds kTimeToFlush{1};

}  // namespace

FaultPropagator::FaultPropagator(const Group& group, const Topology& topology,
                                 ShmControlBlock& control_block)
    : network_(Network::get()),
      group_(group),
      topology_(topology),
      control_block_(control_block),
      box_(network_.groups().box(group.id)),
      left_(group.size()),
      channels_(group.links, group.id, TrafficClass::control),
      told_(group.size()) {
  for (int rank = 0; rank < group.size(); ++rank) {
    if (group.links[rank]) rank_of_process_[group.links[rank]->process()] = rank;
  }
}

void FaultPropagator::discard_data() {
  for (const auto& [process, rank] : rank_of_process_) group_.links[rank]->discard(group_.id);
}

void FaultPropagator::retire() {
  network_.groups().retire(group_.id);
  for (const auto& [process, rank] : rank_of_process_) group_.links[rank]->forget(group_.id);
}

void FaultPropagator::progress() {
  const std::lock_guard lock(mutex_);
  for (const auto& [process, text] : box_->take_all()) {
    const auto sender = rank_of_process_.find(process);
    if (sender == rank_of_process_.end()) continue;
    try {
      read(sender->second, FaultMessage::decode(text, group_.size()));
    } catch (const Error& error) {
      control_block_.post_fault(
          {Fault::Kind::other, {group_.members[sender->second]}, error.what()});
    }
  }
  // A fault spares the calls that its sender had finished, since all can still finish those.
  fault_waits_ = remote_fault_ && remote_fault_->call > first_unfinished_call();
  if (remote_fault_ && !fault_waits_) {
    control_block_.post_fault(remote_fault_->fault);
    first_failed_call_ = remote_fault_->call;
  }
  spread();
}

void FaultPropagator::read(int sender, const FaultMessage& message) {
  switch (message.kind) {
    case FaultMessage::Kind::fault:
      if (!remote_fault_) remote_fault_ = message;
      remote_fault_->call = std::min(remote_fault_->call, message.call);
      break;
    case FaultMessage::Kind::leaving:
      left_[sender] = true;
      Endpoint::get().doorbell().ring(kAllSleepers, group_.id);
      break;
    case FaultMessage::Kind::inquiry:
      channels_[sender].send_control(answer_for_this_host(message.call).encode());
      break;
    case FaultMessage::Kind::answer:
      for (std::optional<Inquiry>* open : {&inquiry_, &survey_}) {
        if (!*open || (*open)->call != message.call) continue;
        (*open)->silent.erase(sender);
        (*open)->late.insert(message.late.begin(), message.late.end());
        (*open)->behind.insert(message.behind.begin(), message.behind.end());
      }
      break;
  }
}

// The ranks of a host end each call together, so the furthest rank speaks for all.
std::uint64_t FaultPropagator::first_unfinished_call() const {
  std::uint64_t finished = 0;
  for (int place = 0; place < std::ssize(topology_.host_ranks()); ++place) {
    finished = std::max(finished, control_block_.progress(place).finished);
  }
  return finished + 1;
}

void FaultPropagator::spread() {
  const bool broken = control_block_.has_fault();
  if (!broken && !control_block_.has_left(topology_.local_rank())) return;
  for (const auto& [process, rank] : rank_of_process_) {
    if (told_[rank] || group_.links[rank]->state() != Link::State::open) continue;
    told_[rank] = true;
    const FaultMessage news = broken ? FaultMessage{FaultMessage::Kind::fault,
                                                    first_unfinished_call(), control_block_.fault()}
                                     : FaultMessage{FaultMessage::Kind::leaving};
    channels_[rank].send_control(news.encode());
  }
}

std::optional<Fault> FaultPropagator::catch_up() {
  for (const auto& [process, rank] : rank_of_process_) group_.links[rank]->pump();
  progress();
  const std::lock_guard lock(mutex_);
  return remote_fault_ ? std::optional(remote_fault_->fault) : std::nullopt;
}

// The network's thread takes the lock too, and must go on reading heartbeats meanwhile.
void FaultPropagator::flush() {
  progress();
  std::unique_lock lock(mutex_);
  if (!flush_deadline_) flush_deadline_ = Deadline(kTimeToFlush);
  for (const auto& [process, rank] : rank_of_process_) {
    while (told_[rank] && !channels_[rank].delivered() && !group_.lost(rank) &&
           !flush_deadline_.passed()) {
      if (channels_[rank].poll()) continue;
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      lock.lock();
    }
  }
}

FaultMessage FaultPropagator::answer_for_this_host(std::uint64_t call) const {
  FaultMessage answer{FaultMessage::Kind::answer, call};
  for (const int rank : topology_.host_ranks()) {
    const auto [entered, finished] = control_block_.progress(topology_.local_rank_of(rank));
    if (entered < call) (entered == finished ? answer.late : answer.behind).push_back(rank);
  }
  return answer;
}

void FaultPropagator::inquire(std::optional<Inquiry>& inquiry, std::uint64_t call, TimePoint now) {
  inquiry = {call, now + kTimeToAnswer};
  const FaultMessage own = answer_for_this_host(call);
  inquiry->late.insert(own.late.begin(), own.late.end());
  inquiry->behind.insert(own.behind.begin(), own.behind.end());
  for (int host = 0; host < topology_.hosts(); ++host) {
    if (host == topology_.own_host()) continue;
    inquiry->silent.insert(topology_.leader_of(host));
    channels_[topology_.leader_of(host)].send_control(
        FaultMessage{FaultMessage::Kind::inquiry, call}.encode());
  }
}

std::vector<int> FaultPropagator::Inquiry::culprits() const {
  const std::set<int>& ranks = !late.empty() ? late : !silent.empty() ? silent : behind;
  return {ranks.begin(), ranks.end()};
}

std::optional<std::vector<int>> FaultPropagator::find_absent(std::uint64_t call, TimePoint now) {
  catch_up();
  const std::lock_guard lock(mutex_);
  if (!inquiry_ || inquiry_->call != call || now > inquiry_->deadline + kTimeToAnswer) {
    inquire(inquiry_, call, now);
  }
  // A rank that is still in an earlier call waits for another, which its own timeout will name.
  const auto& [asked, deadline, silent, late, behind] = *inquiry_;
  if (now < deadline && (!silent.empty() || (late.empty() && !behind.empty()))) return std::nullopt;
  return inquiry_->culprits();
}

void FaultPropagator::begin_survey(std::uint64_t call) {
  const std::lock_guard lock(mutex_);
  inquire(survey_, call, Clock::now());
}

bool FaultPropagator::survey_complete() {
  catch_up();
  const std::lock_guard lock(mutex_);
  return survey_->silent.empty();
}

std::vector<int> FaultPropagator::survey_culprits() {
  const std::lock_guard lock(mutex_);
  return survey_->culprits();
}

}  // namespace closeranks::internal
