#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "transport/net/channels.hpp"
#include "transport/shm/endpoint.hpp"

namespace closeranks::internal {

class CommTree;

/// What the heartbeats say of a process. The doorbell rings when a flag changes.
struct PeerLiveness {
  explicit PeerLiveness(std::uint64_t process) : process(process) {}

  const std::uint64_t process;
  std::atomic<bool> has_answered{false};
  std::atomic<bool> silent{false};
  std::atomic<TimePoint> heard_at{};
};

/// Who belongs to a communicator in one epoch, and the route to each. All lists are by rank.
struct Group {
  int size() const { return static_cast<int>(members.size()); }
  /// Whether the rank's process, or the link to it, has ended.
  bool ended(int rank) const {
    return links[rank] ? links[rank]->state() == Link::State::ended : peers[rank]->dead();
  }
  bool died(int rank) const { return links[rank] ? links[rank]->died() : peers[rank]->dead(); }
  bool lost(int rank) const { return ended(rank) || liveness[rank]->silent.load(); }
  /// Throws std::invalid_argument for an id that is not a member's.
  int rank_of(int member) const;
  std::vector<std::uint64_t> processes() const;
  std::vector<int> ids_of(std::vector<int> ranks) const;

  /// The given ranks, this one among them, in the given order.
  Group part(GroupId part_id, const std::vector<int>& ranks) const;
  /// Makes the present ranks the original ones.
  void start_afresh();

  GroupId id;
  int rank;
  std::vector<int> members;
  bool elastic = false;
  /// Each rank's original rank, and how many of those there are. A newcomer takes a vacant one.
  std::vector<int> origins;
  int width = 0;
  /// For the next newcomer. Zero unless the communicator is that of a whole job.
  int next_id = 0;
  /// Equal for ranks on one machine, whatever the transport between them.
  std::vector<int> machines;
  /// Equal for ranks that share memory.
  std::vector<int> hosts;
  /// Each rank has either a peer, if it shares memory with this one, or a link.
  std::vector<std::shared_ptr<Peer>> peers;
  Links links;
  std::vector<std::shared_ptr<PeerLiveness>> liveness;
  /// The communicators of the same init(). CommTree::add() sets the two fields after it.
  std::shared_ptr<CommTree> tree;
  bool is_root = false;  ///< Whether init() made the communicator, in this or an earlier epoch.
  std::uint64_t generation = 0;  ///< The root's epoch when the communicator was made.
};

}  // namespace closeranks::internal
