#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace closeranks::internal {

/// For each expert, the ranks that hold it, in ascending order. Shared experts follow routed ones.
using Holders = std::vector<std::vector<int>>;

/// Of the routed kind, and as many again of the shared.
inline constexpr int kMostExperts = 1 << 20;

struct ExpertCounts {
  int total() const { return routed + shared; }
  bool operator==(const ExpertCounts&) const = default;

  int routed;
  int replicas;  ///< Wanted of each routed expert.
  int shared;
  int shared_ranks;
};

/// Shared experts on the first ranks, and routed ones in equal runs on the others. Throws
/// std::invalid_argument for counts that do not fit.
Holders place_afresh(const ExpertCounts& counts, int ranks);

/// Where the experts are. A *copy* is one expert on one rank; copies are numbered by rank and then
/// by expert.
class Placement {
 public:
  /// Throws std::invalid_argument for a bad table.
  Placement(Holders holders, const ExpertCounts& counts, int ranks);

  const Holders& holders() const { return holders_; }
  int routed() const { return routed_; }
  int shared() const { return static_cast<int>(holders_.size()) - routed_; }
  std::uint64_t digest() const { return digest_; }

  int copies() const { return static_cast<int>(expert_of_.size()); }
  int rank_of(int copy) const { return rank_of_[copy]; }
  int expert_of(int copy) const { return expert_of_[copy]; }
  const std::vector<int>& copies_of(int expert) const { return copies_of_[expert]; }
  int first_copy_on(int rank) const { return first_copy_[rank]; }
  std::span<const int> experts_on(int rank) const {
    return std::span(expert_of_)
        .subspan(first_copy_[rank], first_copy_[rank + 1] - first_copy_[rank]);
  }

 private:
  Holders holders_;
  int routed_;
  std::uint64_t digest_;
  std::vector<int> rank_of_;
  std::vector<int> expert_of_;
  std::vector<int> first_copy_;
  std::vector<std::vector<int>> copies_of_;
};

}  // namespace closeranks::internal
