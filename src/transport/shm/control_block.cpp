#include "transport/shm/control_block.hpp"

#include <algorithm>
#include <cstring>

namespace closeranks::internal {
namespace {

std::size_t flags_bytes(std::size_t ranks) { return round_up(sizeof(int) + ranks, 2 * kCacheLine); }

}  // namespace

std::size_t ShmControlBlock::bytes(std::size_t ranks) {
  return round_up(flags_bytes(ranks) + (ranks + 1) * sizeof(std::uint64_t) + ranks * sizeof(Report),
                  2 * kCacheLine);
}

ShmControlBlock::ShmControlBlock(std::byte* memory, int rank, Peers peers)
    : first_reporter_(reinterpret_cast<std::atomic<int>*>(memory)),
      left_(reinterpret_cast<std::atomic<bool>*>(memory + sizeof(int))),
      progress_(reinterpret_cast<std::atomic<std::uint64_t>*>(memory + flags_bytes(peers.size()))),
      reports_(reinterpret_cast<Report*>(progress_ + peers.size() + 1)),
      rank_(rank),
      peers_(peers) {}

void ShmControlBlock::detach(Mapping& mapping) {
  const std::lock_guard lock(reporting_);
  mapping.detach(bytes(peers_.size()), [this](std::byte* copy) { copy_to(copy); });
}

void ShmControlBlock::copy_to(std::byte* memory) const {
  const auto* start = reinterpret_cast<const std::byte*>(first_reporter_);
  const std::size_t before_reports = reinterpret_cast<const std::byte*>(reports_) - start;
  std::memcpy(memory, start, before_reports);
  if (const int reporter = reinterpret_cast<std::atomic<int>*>(memory)->load() - 1; reporter >= 0) {
    std::memcpy(memory + before_reports + reporter * sizeof(Report), &reports_[reporter],
                sizeof(Report));
  }
}

Fault ShmControlBlock::fault() const {
  const std::lock_guard lock(reporting_);
  const int reporter = first_reporter_->load() - 1;
  // A peer's fault may have shown just before the memory was detached, and missed the copy.
  if (reporter < 0) return {Fault::Kind::other, {}, "the communicator was closed"};
  const Report& report = reports_[reporter];
  return {report.kind,
          {report.members.begin(), report.members.begin() + report.count},
          report.message.data()};
}

void ShmControlBlock::post_fault(const Fault& fault) {
  const std::lock_guard lock(reporting_);
  if (has_fault()) return;
  Report& report = reports_[rank_];
  report.kind = fault.kind;
  report.count = static_cast<std::uint32_t>(std::min(fault.members.size(), report.members.size()));
  std::copy_n(fault.members.begin(), report.count, report.members.begin());
  fault.message.copy(report.message.data(), report.message.size() - 1);
  int nobody = 0;
  if (first_reporter_->compare_exchange_strong(nobody, rank_ + 1)) wake_all();
}

void ShmControlBlock::post_leaving() {
  left_[rank_].store(true);
  wake_all();
}

void ShmControlBlock::wake_all() const {
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) peers_.ring(rank, kAllSleepers);
}

}  // namespace closeranks::internal
