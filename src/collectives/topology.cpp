#include "collectives/topology.hpp"

#include <algorithm>
#include <bit>
#include <map>

namespace closeranks::internal {

Topology::Topology(const std::vector<int>& labels, int rank) : rank_(rank) {
  std::map<int, int> numbers;
  for (const int label : labels) {
    const auto [entry, added] = numbers.emplace(label, hosts());
    if (added) ranks_on_.emplace_back();
    std::vector<int>& ranks = ranks_on_[entry->second];
    local_rank_of_.push_back(static_cast<int>(ranks.size()));
    ranks.push_back(size());
    host_of_.push_back(entry->second);
  }
  int before = 0;
  for (const std::vector<int>& ranks : ranks_on_) {
    ranks_before_.push_back(before);
    before += static_cast<int>(ranks.size());
  }
  find_blocks(0, size());

  // Each host starts with the next one, so that they do not all turn to the same host at once.
  proxied_.resize(host_ranks().size());
  for (int shift = 0; shift < hosts(); ++shift) {
    for (const int other : ranks_on((own_host() + shift) % hosts())) {
      std::vector<int>& list = proxied_[local_rank_of(proxy(own_host(), other))];
      list.push_back(other);
      most_proxied_ = std::max(most_proxied_, static_cast<int>(list.size()));
    }
  }
}

void Topology::find_blocks(int first, int count) {
  const int host = host_of(first);
  const auto ranks = host_of_.begin() + first;
  if (std::all_of(ranks, ranks + count, [host](int other) { return other == host; })) {
    blocks_.push_back({first, count, host});
    if (host == own_host()) own_blocks_.push_back(blocks_.back());
    return;
  }
  const auto left = static_cast<int>(std::bit_floor(static_cast<unsigned>(count - 1)));
  find_blocks(first, left);
  find_blocks(first + left, count - left);
}

int Topology::proxy(int host, int rank) const {
  if (host == host_of(rank)) return rank;
  const std::vector<int>& ranks = ranks_on(host);
  return ranks[(ranks_before_[host_of(rank)] + local_rank_of(rank)) % ranks.size()];
}

}  // namespace closeranks::internal
