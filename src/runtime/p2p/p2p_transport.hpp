#pragma once

#include "collectives/topology.hpp"
#include "control/group.hpp"
#include "transport/net/channels.hpp"
#include "transport/shm/rings.hpp"

namespace closeranks::internal {

/// Frames to and from any rank, with the interface of Rings: by ring on this host, else by link.
class P2pTransport {
 public:
  P2pTransport(const Group& group, const Topology& topology, Rings& rings)
      : topology_(topology),
        rings_(rings),
        channels_(group.links, group.id, TrafficClass::transfers) {}

  bool remote(int peer) const { return channels_.remote(peer); }
  Channel& channel(int peer) { return channels_[peer]; }
  void connect(int peer) {
    if (remote(peer)) channel(peer).link().want();
  }

  std::size_t largest_frame(int peer) const {
    return remote(peer) ? kLongestMessage : rings_.largest_frame();
  }

  std::byte* reserve(int peer, std::size_t bytes) {
    return remote(peer) ? extend(outgoing_, bytes)
                        : rings_.reserve(topology_.local_rank_of(peer), bytes);
  }

  void commit(int peer) {
    if (!remote(peer)) return rings_.commit(topology_.local_rank_of(peer));
    channel(peer).send_message(std::exchange(outgoing_, {}));
  }

  /// A frame that this returns must be popped before the next call.
  ByteSpan peek(int peer) {
    if (!remote(peer)) return rings_.peek(topology_.local_rank_of(peer));
    return incoming_ = channel(peer).take_message().value_or(Bytes());
  }

  void pop(int peer) {
    if (!remote(peer)) rings_.pop(topology_.local_rank_of(peer));
  }

  /// Only for a rank of this host.
  const Peer& process(int rank) const { return rings_.process(topology_.local_rank_of(rank)); }
  void arm_rings(Sleepers kind) { rings_.arm(kind); }
  void disarm_rings(Sleepers kind) { rings_.disarm(kind); }
  void abandon() { channels_.abandon(); }

 private:
  const Topology& topology_;
  Rings& rings_;
  Channels channels_;
  Bytes outgoing_;
  Bytes incoming_;
};

}  // namespace closeranks::internal
