#include "transport/net/connector.hpp"

#include <algorithm>
#include <utility>

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kLongestInterval{1};
// An outage may take 80% of the limit, which leaves time for four attempts.
constexpr int kAttemptsPerLimit = 20;

}  // namespace

Clock::duration Connector::limit() const {
  return has_opened_ ? limit_ : std::max(limit_, time_to_open_);
}

Clock::duration Connector::interval() const {
  return std::min<Clock::duration>(limit() / kAttemptsPerLimit, kLongestInterval);
}

// The two ends use odd and even numbers, so that dials which cross never tie.
std::uint64_t Connector::propose(Purpose purpose) {
  std::uint64_t& highest = highest_[index(purpose)];
  return highest = (highest / 2 + 1) * 2 + (has_lower_id_ ? 1 : 0);
}

bool Connector::admits(Purpose purpose, std::uint64_t number) const {
  return number > highest(purpose) && (purpose == Purpose::liveness || resumable_);
}

void Connector::hear_of(Purpose purpose, std::uint64_t number) {
  highest_[index(purpose)] = std::max(highest(purpose), number);
}

void Connector::connected(Purpose purpose, bool dialled_here, TimePoint now) {
  if (purpose == Purpose::liveness) {
    has_liveness_ = true;
    saw_fin_ = dead_ = false;
    if (!dialled_here) peers_turn_until_ = now + interval();
  } else {
    has_opened_ = true;
    on_trial_until_ = now + limit_ / 2;
    waited_ = {};
  }
}

void Connector::liveness_ended(bool by_fin) {
  has_liveness_ = false;
  saw_fin_ = by_fin;
}

// The FIN alone could be that of a proxy, which has found the connection idle.
void Connector::turned_away() { dead_ = saw_fin_; }

Connector::Plan Connector::advance(TimePoint now, ConnectionState data, bool held_up) {
  const Clock::duration limit = this->limit();
  // A longer gap is a pause of this process, in which it could not dial.
  waited_ += std::min(now - std::min(now, std::exchange(last_advance_, now)), limit / 5);
  const bool all_well = has_liveness_ && data == ConnectionState::up;
  if (std::exchange(data_, data) != data || all_well) waited_ = {};
  const bool expired = waited_ >= limit;

  // The FIN can overtake the last bytes of a rank that has finished its call and exited.
  if (dead_) return {data == ConnectionState::up ? End::none : End::died};
  if (ended_there_ || (data == ConnectionState::down && expired && !held_up)) {
    return {End::unreachable};
  }
  const Clock::duration interval = expired ? limit : this->interval();
  if (!has_liveness_) return {End::none, Purpose::liveness, interval};
  // Past the limit, an old connection is left to TCP's retransmissions.
  const bool needs_data = data == ConnectionState::down ||
                          (data == ConnectionState::overdue && !expired && now >= on_trial_until_);
  if (!needs_data || !resumable_ || now < peers_turn_until_) return {};
  return {End::none, Purpose::data, interval};
}

}  // namespace closeranks::internal
