#pragma once

#include <vector>

namespace closeranks::internal {

/// How the ranks of a communicator are grouped into hosts. To the algorithms a host is a set of
/// ranks that share memory, so with shared memory turned off each rank is a host of its own.
class Topology {
 public:
  /// A largest subtree of the reduction tree whose ranks are all on one host.
  struct Block {
    int first;
    int count;
    int host;
  };

  /// Ranks with the same label share a host. Hosts are numbered by their lowest rank.
  Topology(const std::vector<int>& labels, int rank);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(host_of_.size()); }
  int hosts() const { return static_cast<int>(ranks_on_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  /// The rank's index among those of its host.
  int local_rank_of(int rank) const { return local_rank_of_[rank]; }
  const std::vector<int>& ranks_on(int host) const { return ranks_on_[host]; }
  int leader_of(int host) const { return ranks_on_[host].front(); }

  int own_host() const { return host_of(rank_); }
  int local_rank() const { return local_rank_of(rank_); }
  /// The ranks of this rank's host, itself included, by local rank.
  const std::vector<int>& host_ranks() const { return ranks_on(own_host()); }
  bool is_local(int rank) const { return host_of(rank) == own_host(); }

  /// In rank order.
  const std::vector<Block>& blocks() const { return blocks_; }
  const std::vector<Block>& own_blocks() const { return own_blocks_; }

  /// The one rank on `host` that exchanges bulk data with `rank` on behalf of that host; on the
  /// rank's own host, itself. On equal hosts it has the same local rank.
  int proxy(int host, int rank) const;
  /// By local rank: the ranks for which that rank is the proxy, itself first.
  const std::vector<std::vector<int>>& proxied() const { return proxied_; }
  /// The length of the longest of those lists.
  int most_proxied() const { return most_proxied_; }

 private:
  void find_blocks(int first, int count);

  int rank_;
  std::vector<int> host_of_;
  std::vector<int> local_rank_of_;
  std::vector<std::vector<int>> ranks_on_;
  std::vector<int> ranks_before_;  ///< For each host, how many ranks the hosts before it have.
  std::vector<Block> blocks_;
  std::vector<Block> own_blocks_;
  std::vector<std::vector<int>> proxied_;
  int most_proxied_ = 0;
};

}  // namespace closeranks::internal
