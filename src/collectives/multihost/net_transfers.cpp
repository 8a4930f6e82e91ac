#include "collectives/multihost/net_transfers.hpp"

#include <algorithm>

namespace closeranks::internal {

Channel& NetTransfers::use(int rank) {
  if (!in_use_[rank]) used_.push_back(rank);
  in_use_[rank] = true;
  return channels_[rank];
}

// Waiting connects too, since only a link can tell that the rank has died.
void NetTransfers::need_message(int rank) {
  use(rank).link().want();
  needs_.push_back({Need::message, {rank, 0}});
}

void NetTransfers::need_all_moved() {
  for (const int rank : used_) needs_.push_back({Need::moved, {rank, 0}});
}

void NetTransfers::need_everything() {
  for (const int rank : used_) needs_.push_back({Need::everything, {rank, 0}});
}

bool NetTransfers::poll() {
  bool moved = false;
  for (const int rank : used_) moved |= channels_[rank].poll();
  return moved;
}

bool NetTransfers::satisfied() {
  // By the time the other needs are met, a receipt may have made it needless to ask the kernel.
  bool others_met = true;
  std::erase_if(needs_, [&](const Need& need) {
    if (need.kind == Need::everything && !others_met) return false;
    const bool met = is_met(need);
    others_met &= met;
    return met;
  });
  return needs_.empty();
}

bool NetTransfers::is_met(const Need& need) {
  const Channel& channel = channels_[need.mark.rank];
  const Channel::Status status = channel.status();
  switch (need.kind) {
    case Need::message:
      return status.has_message;
    case Need::sent:
      return status.sent >= need.mark.position;
    case Need::received:
      return status.received >= need.mark.position;
    case Need::moved:
      return status.received_all && status.sent_all;
    case Need::everything:
      break;
  }
  return status.received_all && channel.delivered();
}

std::vector<int> NetTransfers::awaited() {
  std::erase_if(needs_, [this](const Need& need) { return is_met(need); });
  std::vector<int> ranks;
  ranks.reserve(needs_.size());
  for (const Need& need : needs_) ranks.push_back(need.mark.rank);
  return ranks;
}

bool NetTransfers::must_be_polled() {
  return std::ranges::any_of(needs_, [this](const Need& need) {
    return need.kind == Need::everything && channels_[need.mark.rank].draining();
  });
}

void NetTransfers::arm(Sleepers kind) {
  for (const int rank : used_) channels_[rank].arm(kind);
}

void NetTransfers::release(bool failed) {
  if (failed) channels_.abandon();
  for (const int rank : used_) {
    channels_[rank].send_receipt();
    in_use_[rank] = false;
  }
  used_.clear();
  needs_.clear();
}

}  // namespace closeranks::internal
