#include "transport/shm/slots.hpp"

#include <algorithm>

#include "base/tuning.hpp"

namespace closeranks::internal {

// A rank's share of a slot should stay in its second-level cache, yet be worth the step.
std::size_t Slots::bytes(std::size_t ranks, std::size_t piece) {
  const std::size_t capacity = std::clamp(ranks * piece / 2, piece, tuning::kLargestSlot);
  return WakeList::bytes(ranks) + 2 * ranks * (round_up(capacity, 32 << 10) + kOverhead);
}

Slots::Slots(std::span<std::byte> memory, int rank, Peers peers)
    : sleepers_(memory.data(), peers),
      slots_(memory.data() + WakeList::bytes(peers.size())),
      stride_((memory.size() - WakeList::bytes(peers.size())) / (2 * peers.size())),
      capacity_(stride_ - kOverhead),
      rank_(rank),
      size_(static_cast<int>(peers.size())) {
  for (const int step : {0, 1}) header(rank_, step).stamp = {};
}

std::vector<int> Slots::absent() const {
  std::vector<int> ranks;
  for (int other = 0; other < size_; ++other) {
    if (!arrived(other)) ranks.push_back(other);
  }
  return ranks;
}

}  // namespace closeranks::internal
