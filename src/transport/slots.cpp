#include "transport/slots.hpp"

#include <algorithm>

namespace closeranks::internal {

// A rank's share of a slot should stay in its second-level cache, yet be worth the step.
std::size_t Slots::capacity_for(std::size_t ranks) {
  return std::clamp<std::size_t>(ranks * (64 << 10), 128 << 10, 1 << 20);
}

// The spare line keeps the prefetcher from pairing a header with another slot's data.
std::size_t Slots::stride_for(std::size_t ranks) { return capacity_for(ranks) + 2 * kCacheLine; }

std::size_t Slots::bytes(std::size_t ranks) {
  return WakeList::bytes(ranks) + 2 * ranks * stride_for(ranks);
}

Slots::Slots(std::byte* memory, int rank, Peers peers)
    : sleepers_(memory, peers),
      slots_(memory + WakeList::bytes(peers.size())),
      capacity_(capacity_for(peers.size())),
      stride_(stride_for(peers.size())),
      rank_(rank),
      size_(static_cast<int>(peers.size())) {}

std::vector<int> Slots::absent() const {
  std::vector<int> ranks;
  for (int other = 0; other < size_; ++other) {
    if (!arrived(other)) ranks.push_back(other);
  }
  return ranks;
}

}  // namespace closeranks::internal
