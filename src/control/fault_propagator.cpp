#include "control/fault_propagator.hpp"

#include <thread>

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToAnswer{2};
constexpr std::chrono::seconds kTimeToSeeOff{1};

}  // namespace

Liaison::Liaison(const Roster& roster, const Topology& topology, Notices& notices)
    : network_(Network::get()),
      roster_(roster),
      topology_(topology),
      notices_(notices),
      box_(network_.groups().box(roster.id)),
      left_(roster.size()),
      channels_(roster.links, roster.id, Lane::bulletins),
      told_(roster.size()) {
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (roster.links[rank]) rank_of_process_[roster.links[rank]->process()] = rank;
  }
}

void Liaison::discard_data() {
  for (const auto& [process, rank] : rank_of_process_) roster_.links[rank]->discard(roster_.id);
}

void Liaison::retire() {
  network_.groups().retire(roster_.id);
  for (const auto& [process, rank] : rank_of_process_) roster_.links[rank]->forget(roster_.id);
}

void Liaison::tend() {
  const std::lock_guard lock(mutex_);
  for (const auto& [process, text] : box_->take_all()) {
    const auto sender = rank_of_process_.find(process);
    if (sender == rank_of_process_.end()) continue;
    try {
      read(sender->second, Bulletin::decode(text, roster_.size()));
    } catch (const Error& error) {
      notices_.post_fault({Fault::Kind::other, {roster_.members[sender->second]}, error.what()});
    }
  }
  // A fault spares the calls that its sender had finished, since all can still finish those.
  fault_waits_ = remote_fault_ && remote_fault_->call > first_unfinished_call();
  if (remote_fault_ && !fault_waits_) {
    notices_.post_fault(remote_fault_->fault);
    doomed_from_ = remote_fault_->call;
  }
  spread();
}

void Liaison::read(int sender, const Bulletin& bulletin) {
  switch (bulletin.kind) {
    case Bulletin::Kind::fault:
      if (!remote_fault_) remote_fault_ = bulletin;
      remote_fault_->call = std::min(remote_fault_->call, bulletin.call);
      break;
    case Bulletin::Kind::leaving:
      left_[sender] = true;
      Endpoint::get().doorbell().ring(kAllSleepers, roster_.id);
      break;
    case Bulletin::Kind::inquiry:
      channels_[sender].send_bulletin(answer_for_this_host(bulletin.call).encode());
      break;
    case Bulletin::Kind::answer:
      for (std::optional<Inquiry>* open : {&inquiry_, &survey_}) {
        if (!*open || (*open)->call != bulletin.call) continue;
        (*open)->silent.erase(sender);
        (*open)->late.insert(bulletin.late.begin(), bulletin.late.end());
        (*open)->behind.insert(bulletin.behind.begin(), bulletin.behind.end());
      }
      break;
  }
}

// The ranks of a host end each call together: if one has finished it, the others are sure to.
std::uint64_t Liaison::first_unfinished_call() const {
  std::uint64_t finished = 0;
  for (int place = 0; place < std::ssize(topology_.neighbours()); ++place) {
    finished = std::max(finished, notices_.progress(place).finished);
  }
  return finished + 1;
}

void Liaison::spread() {
  const bool broken = notices_.has_fault();
  if (!broken && !notices_.has_left(topology_.own_place())) return;
  for (const auto& [process, rank] : rank_of_process_) {
    if (told_[rank] || roster_.links[rank]->state() != Link::State::open) continue;
    told_[rank] = true;
    const Bulletin news =
        broken ? Bulletin{Bulletin::Kind::fault, first_unfinished_call(), notices_.fault()}
               : Bulletin{Bulletin::Kind::leaving};
    channels_[rank].send_bulletin(news.encode());
  }
}

std::optional<Fault> Liaison::catch_up() {
  for (const auto& [process, rank] : rank_of_process_) roster_.links[rank]->pump();
  tend();
  const std::lock_guard lock(mutex_);
  return remote_fault_ ? std::optional(remote_fault_->fault) : std::nullopt;
}

// The network's thread takes the lock too, and must go on reading heartbeats meanwhile.
void Liaison::see_off() {
  tend();
  std::unique_lock lock(mutex_);
  if (!seen_off_by_) seen_off_by_ = Deadline(kTimeToSeeOff);
  for (const auto& [process, rank] : rank_of_process_) {
    while (told_[rank] && !channels_[rank].delivered() && !roster_.lost(rank) &&
           !seen_off_by_.passed()) {
      if (channels_[rank].poll()) continue;
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      lock.lock();
    }
  }
}

Bulletin Liaison::answer_for_this_host(std::uint64_t call) const {
  Bulletin answer{Bulletin::Kind::answer, call};
  for (const int rank : topology_.neighbours()) {
    const auto [entered, finished] = notices_.progress(topology_.place_of(rank));
    if (entered < call) (entered == finished ? answer.late : answer.behind).push_back(rank);
  }
  return answer;
}

void Liaison::inquire(std::optional<Inquiry>& inquiry, std::uint64_t call, TimePoint now) {
  inquiry = {call, now + kTimeToAnswer};
  const Bulletin own = answer_for_this_host(call);
  inquiry->late.insert(own.late.begin(), own.late.end());
  inquiry->behind.insert(own.behind.begin(), own.behind.end());
  for (int host = 0; host < topology_.hosts(); ++host) {
    if (host == topology_.own_host()) continue;
    inquiry->silent.insert(topology_.leader_of(host));
    channels_[topology_.leader_of(host)].send_bulletin(
        Bulletin{Bulletin::Kind::inquiry, call}.encode());
  }
}

std::vector<int> Liaison::Inquiry::culprits() const {
  const std::set<int>& ranks = !late.empty() ? late : !silent.empty() ? silent : behind;
  return {ranks.begin(), ranks.end()};
}

std::optional<std::vector<int>> Liaison::find_absent(std::uint64_t call, TimePoint now) {
  catch_up();
  const std::lock_guard lock(mutex_);
  if (!inquiry_ || inquiry_->call != call || now > inquiry_->deadline + kTimeToAnswer) {
    inquire(inquiry_, call, now);
  }
  // A rank that is behind waits for another, and its own timeout is about to say for whom.
  const auto& [asked, deadline, silent, late, behind] = *inquiry_;
  if (now < deadline && (!silent.empty() || (late.empty() && !behind.empty()))) return std::nullopt;
  return inquiry_->culprits();
}

void Liaison::begin_survey(std::uint64_t call) {
  const std::lock_guard lock(mutex_);
  inquire(survey_, call, Clock::now());
}

bool Liaison::survey_complete() {
  catch_up();
  const std::lock_guard lock(mutex_);
  return survey_->silent.empty();
}

std::vector<int> Liaison::survey_culprits() {
  const std::lock_guard lock(mutex_);
  return survey_->culprits();
}

}  // namespace closeranks::internal
