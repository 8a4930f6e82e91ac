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

/// A minimum-cost flow from experts to ranks, in which a copy that must be loaded costs one.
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
    while (std::ranges::max(missing_) != 0) add_cheapest_copy();
  }

  bool chosen(int expert, int rank) const { return chosen_[at(expert, rank)]; }

 private:
  static constexpr int kFar = std::numeric_limits<int>::max() / 2;

  std::size_t at(int expert, int rank) const {
    return static_cast<std::size_t>(expert) * ranks_ + rank;
  }

  // The nodes are the experts, then the ranks. A path may take a copy off one rank for another.
  void add_cheapest_copy() {
    std::vector<int> cost(experts_ + ranks_, kFar);
    std::vector<int> before(cost.size(), -1);
    std::vector<bool> queued(cost.size());
    std::deque<int> queue;
    const auto relax = [&](int from, int to, int reached) {
      if (reached >= cost[to]) return;
      cost[to] = reached;
      before[to] = from;
      if (!queued[to]) queue.push_back(to);
      queued[to] = true;
    };
    for (int expert = 0; expert < experts_; ++expert) {
      if (missing_[expert] != 0) relax(-1, expert, 0);
    }
    for (; !queue.empty(); queue.pop_front()) {
      const int node = queue.front();
      queued[node] = false;
      for (int rank = 0; node < experts_ && rank < ranks_; ++rank) {
        if (!chosen(node, rank)) relax(node, experts_ + rank, cost[node] + price(node, rank));
      }
      for (int expert = 0; node >= experts_ && expert < experts_; ++expert) {
        const int rank = node - experts_;
        if (chosen(expert, rank)) relax(node, expert, cost[node] - price(expert, rank));
      }
    }
    follow(cheapest_rank_with_room(cost), before);
  }

  int price(int expert, int rank) const { return held_[at(expert, rank)] ? 0 : 1; }

  // No rank gets its one extra copy until all have their share.
  int cheapest_rank_with_room(const std::vector<int>& cost) const {
    const int room = std::max(fewest_, std::ranges::min(load_) + 1);
    int best = -1;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (load_[rank] < room && (best < 0 || cost[experts_ + rank] < cost[experts_ + best]))
        best = rank;
    }
    return best;
  }

  void follow(int rank, const std::vector<int>& before) {
    ++load_[rank];
    while (true) {
      const int expert = before[experts_ + rank];
      chosen_[at(expert, rank)] = true;
      if (before[expert] < 0) {
        --missing_[expert];
        return;
      }
      rank = before[expert] - experts_;
      chosen_[at(expert, rank)] = false;
    }
  }

  int experts_;
  int ranks_;
  int fewest_;
  std::vector<int> missing_;
  std::vector<int> load_;
  std::vector<bool> held_;
  std::vector<bool> chosen_;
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
