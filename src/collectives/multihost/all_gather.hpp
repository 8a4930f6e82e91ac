#pragma once

#include <cstdint>
#include <vector>

#include "collectives/context.hpp"

namespace closeranks::internal {

/// The two stages of all_gatherv(). Making one starts the transfers.
class AllGather {
 public:
  AllGather(CollectiveContext& context, std::vector<Region> pieces, int fan_out);

  /// Waits for the pieces, and passes them on to other hosts and to this host's ranks.
  Task finish();

 private:
  /// This host's edges in the tree that carries one rank's piece. That rank's host is the root.
  struct Relay {
    Relay(const Topology& topology, int source, int fan_out);

    int from = -1;
    std::vector<int> to;
    std::uint64_t start = 0;  ///< Where the piece begins in the bytes that come from `from`.
  };

  CollectiveContext& context_;
  std::vector<Region> pieces_;
  std::vector<Relay> relays_;
};

}  // namespace closeranks::internal
