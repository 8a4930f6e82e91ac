#include "parallel/experts/balancing.hpp"

#include <algorithm>
#include <deque>
#include <limits>
#include <stdexcept>

#include "base/text.hpp"

namespace closeranks::internal {
namespace {

/// Fills in the shared experts, and returns the other ranks.
std::vector<int> place_shared(const Placement& now, const ExpertCounts& counts, int ranks,
                              Holders& holders) {
  if (ranks <= counts.shared) {
    throw std::invalid_argument(concat(ranks, " ranks are too few for ", counts.shared,
                                       " shared experts and the routed ones"));
  }
  const auto each = static_cast<std::size_t>(
      counts.shared == 0 ? 0 : std::min(counts.shared_ranks, ranks - 1) / counts.shared);
  std::vector<int> free(ranks);
  for (int rank = 0; rank < ranks; ++rank) free[rank] = rank;
  for (int expert = counts.routed; expert < counts.total(); ++expert) {
    for (const int rank : now.holders()[expert]) {
      if (holders[expert].size() < each && std::erase(free, rank) != 0)
        holders[expert].push_back(rank);
    }
  }
  for (int expert = counts.routed; expert < counts.total(); ++expert) {
    while (holders[expert].size() < each) {
      const auto idlest =
          std::ranges::min_element(free, {}, [&](int rank) { return now.experts_on(rank).size(); });
      holders[expert].push_back(*idlest);
      free.erase(idlest);
    }
  }
  return free;
}

/// A minimum-cost flow from experts to ranks, in which a copy that must be loaded costs one. As in
/// Dinic's algorithm, one search for the shortest paths serves all the copies that can take them.
class Assignment {
 public:
  Assignment(const Placement& now, const std::vector<int>& ranks, int replicas)
      : experts_(now.routed()),
        ranks_(static_cast<int>(ranks.size())),
        fewest_(experts_ * replicas / ranks_),
        missing_(experts_, replicas),
        load_(ranks_),
        held_(static_cast<std::size_t>(experts_) * ranks_),
        chosen_(held_.size()) {
    for (int rank = 0; rank < ranks_; ++rank) {
      for (const int expert : now.experts_on(ranks[rank])) {
        if (expert >= experts_) continue;
        held_[at(expert, rank)] = true;
        if (missing_[expert] == 0 || load_[rank] == fewest_) continue;
        chosen_[at(expert, rank)] = true;
        --missing_[expert];
        ++load_[rank];
      }
    }
    while (std::ranges::max(missing_) != 0) add_cheapest_copies();
  }

  bool chosen(int expert, int rank) const { return chosen_[at(expert, rank)]; }

 private:
  /// A path's cost and then its length, which keeps the shortest paths free of cycles.
  using Distance = std::pair<int, int>;
  static constexpr Distance kFar{std::numeric_limits<int>::max() / 2, 0};

  static Distance further(Distance from, int cost) { return {from.first + cost, from.second + 1}; }

  std::size_t at(int expert, int rank) const {
    return static_cast<std::size_t>(expert) * ranks_ + rank;
  }

  int price(int expert, int rank) const { return held_[at(expert, rank)] ? 0 : 1; }

  void add_cheapest_copies() {
    find_distances();
    // No rank gets its one extra copy until all have their share.
    room_ = std::max(fewest_, std::ranges::min(load_) + 1);
    cheapest_ = kFar.first;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (load_[rank] < room_) cheapest_ = std::min(cheapest_, distance_[experts_ + rank].first);
    }
    next_.assign(distance_.size(), 0);
    for (int expert = 0; expert < experts_; ++expert) {
      while (missing_[expert] != 0 && place(expert)) --missing_[expert];
    }
  }

  // The nodes are the experts, then the ranks. A path may take a copy off one rank for another.
  void find_distances() {
    distance_.assign(experts_ + ranks_, kFar);
    std::vector<bool> queued(distance_.size());
    std::deque<int> queue;
    const auto relax = [&](int node, Distance reached) {
      if (reached >= distance_[node]) return;
      distance_[node] = reached;
      if (!queued[node]) queue.push_back(node);
      queued[node] = true;
    };
    for (int expert = 0; expert < experts_; ++expert) {
      if (missing_[expert] != 0) relax(expert, {0, 0});
    }
    for (; !queue.empty(); queue.pop_front()) {
      const int node = queue.front();
      queued[node] = false;
      for (int rank = 0; node < experts_ && rank < ranks_; ++rank) {
        if (chosen(node, rank)) continue;
        relax(experts_ + rank, further(distance_[node], price(node, rank)));
      }
      for (int expert = 0; node >= experts_ && expert < experts_; ++expert) {
        const int rank = node - experts_;
        if (chosen(expert, rank)) relax(expert, further(distance_[node], -price(expert, rank)));
      }
    }
  }

  /// Gives the expert one more rank, along a shortest path.
  bool place(int expert) {
    for (int& rank = next_[expert]; rank < ranks_; ++rank) {
      if (chosen(expert, rank) ||
          distance_[experts_ + rank] != further(distance_[expert], price(expert, rank)) ||
          !make_room_on(rank)) {
        continue;
      }
      chosen_[at(expert, rank)] = true;
      return true;
    }
    return false;
  }

  bool make_room_on(int rank) {
    const Distance here = distance_[experts_ + rank];
    if (load_[rank] < room_ && here.first == cheapest_) {
      ++load_[rank];
      return true;
    }
    for (int& expert = next_[experts_ + rank]; expert < experts_; ++expert) {
      if (!chosen(expert, rank) || distance_[expert] != further(here, -price(expert, rank)) ||
          !place(expert)) {
        continue;
      }
      chosen_[at(expert, rank)] = false;
      return true;
    }
    return false;
  }

  int experts_;
  int ranks_;
  int fewest_;
  std::vector<int> missing_;
  std::vector<int> load_;
  std::vector<bool> held_;
  std::vector<bool> chosen_;

  // Of the current search.
  std::vector<Distance> distance_;
  std::vector<int> next_;  ///< By node: the first edge that may still lead to a rank with room.
  int room_ = 0;
  int cheapest_ = 0;
};

}  // namespace

Holders rebalance(const Placement& now, const ExpertCounts& counts, int ranks) {
  Holders holders(counts.total());
  const std::vector<int> routing = place_shared(now, counts, ranks, holders);
  const auto size = static_cast<int>(routing.size());
  const Assignment assignment(now, routing, std::min(counts.replicas, size));
  for (int expert = 0; expert < counts.routed; ++expert) {
    for (int index = 0; index < size; ++index) {
      if (assignment.chosen(expert, index)) holders[expert].push_back(routing[index]);
    }
  }
  return holders;
}

}  // namespace closeranks::internal
