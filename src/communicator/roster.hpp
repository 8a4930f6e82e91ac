#pragma once

#include <memory>
#include <vector>

#include "transport/endpoint.hpp"
#include "transport/net/channels.hpp"

namespace closeranks::internal {

/// Who belongs to a communicator in one epoch, and the way to each. All lists are by rank.
struct Roster {
  int size() const { return static_cast<int>(members.size()); }

  GroupId id;
  int rank;
  std::vector<int> members;
  /// Equal for ranks on one machine, whatever the transport between them.
  std::vector<int> machines;
  /// Equal for ranks that share memory.
  std::vector<int> hosts;
  /// Each rank has either a peer, if it shares memory with this one, or a link.
  std::vector<std::shared_ptr<Peer>> peers;
  Links links;
};

}  // namespace closeranks::internal
