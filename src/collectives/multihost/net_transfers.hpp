#pragma once

#include <coroutine>
#include <cstdint>
#include <vector>

#include "transport/net/channels.hpp"

namespace closeranks::internal {

/// A collective's sends and receives, with ranks on other hosts. An algorithm starts transfers,
/// lists what it needs next, and awaits arrival(). All transfers keep moving meanwhile.
class NetTransfers {
 public:
  NetTransfers(const Links& links, GroupId group)
      : channels_(links, group, TrafficClass::collectives), in_use_(links.size()) {}

  /// A point in the bytes to or from a rank.
  struct Mark {
    int rank;
    std::uint64_t position;
  };

  void send_message(int rank, Bytes message) { use(rank).send_message(std::move(message)); }
  /// Only after need_message() and arrival().
  Bytes take_message(int rank) { return channels_[rank].take_message().value(); }
  Mark send(int rank, const Region& region) { return {rank, use(rank).send(region)}; }
  Mark expect(int rank, const Region& region) { return {rank, use(rank).expect(region)}; }

  void need_message(int rank);
  void need_sent(Mark mark) { needs_.push_back({Need::sent, mark}); }
  void need_received(Mark mark) { needs_.push_back({Need::received, mark}); }
  /// Waits for all transfers to end, so that their memory is free.
  void need_all_moved();
  /// As need_all_moved(), and waits until an exit of this process would lose no bytes.
  void need_everything();

  struct Arrival : std::suspend_always {
    bool await_ready() const { return net.satisfied(); }
    NetTransfers& net;
  };
  Arrival arrival() { return {{}, *this}; }

  /// False if nothing has moved.
  bool poll();
  bool satisfied();
  std::vector<int> awaited();
  /// Whether a need can be met without the doorbell ringing.
  bool must_be_polled();
  void arm(Sleepers kind);
  /// The call has ended, well or badly.
  void release(bool failed);

 private:
  struct Need {
    enum Kind { message, sent, received, moved, everything } kind;
    Mark mark;
  };

  Channel& use(int rank);
  bool is_met(const Need& need);

  Channels channels_;
  std::vector<bool> in_use_;
  std::vector<int> used_;
  std::vector<Need> needs_;
};

}  // namespace closeranks::internal
