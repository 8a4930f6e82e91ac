#include "transport/notices.hpp"

namespace closeranks::internal {
namespace {

std::size_t flags_bytes(std::size_t ranks) { return round_up(sizeof(int) + ranks, 2 * kCacheLine); }

}  // namespace

std::size_t Notices::bytes(std::size_t ranks) {
  return round_up(flags_bytes(ranks) + ranks * sizeof(Report), 2 * kCacheLine);
}

Notices::Notices(std::byte* memory, int rank, Peers peers)
    : first_reporter_(reinterpret_cast<std::atomic<int>*>(memory)),
      left_(reinterpret_cast<std::atomic<bool>*>(memory + sizeof(int))),
      reports_(reinterpret_cast<Report*>(memory + flags_bytes(peers.size()))),
      rank_(rank),
      peers_(peers) {}

Fault Notices::fault() const {
  const Report& report = reports_[first_reporter_->load() - 1];
  Fault fault{report.kind, {}, report.message.data()};
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    if (report.ranks[rank]) fault.ranks.push_back(static_cast<int>(rank));
  }
  return fault;
}

void Notices::post_fault(const Fault& fault) {
  if (has_fault()) return;
  Report& report = reports_[rank_];
  report.kind = fault.kind;
  for (const int rank : fault.ranks) report.ranks.set(rank);
  fault.message.copy(report.message.data(), report.message.size() - 1);
  int nobody = 0;
  if (first_reporter_->compare_exchange_strong(nobody, rank_ + 1)) wake_all();
}

void Notices::post_leaving() {
  left_[rank_].store(true);
  wake_all();
}

void Notices::wake_all() const {
  for (const auto& peer : peers_) peer->doorbell().ring(kAllSleepers);
}

}  // namespace closeranks::internal
