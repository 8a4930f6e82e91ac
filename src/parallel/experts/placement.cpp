#include "parallel/experts/placement.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"

namespace closeranks::internal {

Holders place_afresh(const ExpertCounts& counts, int ranks) {
  const int routing = ranks - counts.shared_ranks;
  if (routing < counts.replicas) {
    throw std::invalid_argument(concat(counts.replicas, " replicas need as many ranks, but ", ranks,
                                       " ranks less ", counts.shared_ranks, " shared ones leave ",
                                       routing));
  }
  Holders holders(counts.total());
  for (int expert = 0; expert < counts.routed; ++expert) {
    for (int replica = 0; replica < counts.replicas; ++replica) {
      // The replicas' runs follow each other, so they land on different ranks and fill all evenly.
      const std::int64_t place = std::int64_t{replica} * counts.routed + expert;
      holders[expert].push_back(
          counts.shared_ranks +
          static_cast<int>(place * routing / (std::int64_t{counts.replicas} * counts.routed)));
    }
  }
  for (int rank = 0; rank < counts.shared_ranks; ++rank) {
    holders[counts.routed + rank / (counts.shared_ranks / counts.shared)].push_back(rank);
  }
  return holders;
}

Placement::Placement(Holders holders, const ExpertCounts& counts, int ranks)
    : holders_(std::move(holders)),
      routed_(counts.routed),
      digest_(mix(counts.routed, counts.shared)),
      copies_of_(holders_.size()) {
  if (std::ssize(holders_) != counts.total()) {
    throw std::invalid_argument(concat("the placement lists ", holders_.size(), " experts, not ",
                                       counts.routed, " routed and ", counts.shared,
                                       " shared ones"));
  }
  std::vector<std::vector<int>> by_rank(ranks);
  for (int expert = 0; expert < counts.total(); ++expert) {
    std::vector<int>& list = holders_[expert];
    std::ranges::sort(list);
    if (std::ranges::adjacent_find(list) != list.end()) {
      throw std::invalid_argument(
          concat("the placement has expert ", expert, " twice on one rank"));
    }
    for (const int rank : list) {
      if (rank < 0 || rank >= ranks) {
        validate_rank(rank, ranks, concat("a rank of expert ", expert).c_str());
      }
      by_rank[rank].push_back(expert);
    }
  }
  for (int rank = 0; rank < ranks; ++rank) {
    first_copy_.push_back(copies());
    for (const int expert : by_rank[rank]) {
      copies_of_[expert].push_back(copies());
      rank_of_.push_back(rank);
      expert_of_.push_back(expert);
      digest_ = mix(mix(digest_, rank), expert);
    }
  }
  first_copy_.push_back(copies());
}

}  // namespace closeranks::internal
