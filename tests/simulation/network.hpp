#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/serialize.hpp"
#include "stage.hpp"
#include "transport/net/connector.hpp"

namespace closeranks::internal::simulation {

struct Packet {
  enum class Kind : std::uint8_t {
    // Within a host.
    message,
    died,
    drained,
    // A handshake, in its order.
    hello,
    proof,
    number,
    taken,
    declined,
    link_ended,
    // Between hosts.
    bytes,
    fin,
    reset,
  };

  Kind kind;
  int sender;
  std::uint64_t connection = 0;  ///< Zero within a host.
  Purpose purpose{};
  std::uint64_t number = 0;
  Bytes bytes;
  Time arrival = 0;
};

/// Carries packets between each ordered pair of processes. Those of one connection keep their
/// order, and lose only a suffix.
class Network {
 public:
  explicit Network(Stage& stage);

  bool local(int one, int other) const {
    return stage_.scenario.processes[one].host == stage_.scenario.processes[other].host;
  }
  bool dead(int process) const { return dead_[process] != Death::none; }
  std::uint64_t new_connection() { return ++connections_; }
  /// Whether TCP could connect now.
  bool connects(int dialler, int listener) const;
  bool cut_for_good(int sender, int receiver) const {
    const Way& way = path(sender, receiver);
    return std::max(way.held_until, way.rejected_until) >= kForever;
  }

  void send(int receiver, Packet packet, Time departure);
  /// Loses some of the last packets that are on their way on a connection, or all.
  void lose_suffix(int sender, int receiver, std::uint64_t connection, bool all);

  /// Packets are dropped, and TCP sends them again some time after `until`.
  void hold(int sender, int receiver, Time until);
  /// A firewall answers the packets with resets.
  void reject(int sender, int receiver, Time until);
  void crash(int process, bool host_too);

  /// Hands over what has arrived, and sets the receiver's alarm for the rest.
  std::vector<Packet> deliver(int receiver);

 private:
  enum class Death : std::uint8_t { none, process, host };

  struct Way {
    Time latency;
    Time last_arrival = 0;
    Time held_until = 0;
    Time retransmitted_at = 0;
    std::uint64_t held_connections = 0;  ///< Those up to this one wait for `retransmitted_at`.
    Time rejected_until = 0;
    std::vector<std::uint64_t> rejected;  ///< Connections that have lost a packet for good.
  };

  Way& path(int sender, int receiver) { return paths_[receiver * size_ + sender]; }
  const Way& path(int sender, int receiver) const { return paths_[receiver * size_ + sender]; }
  Time due_time(const Packet& packet, int receiver) const;
  void answer_with_reset(int receiver, const Packet& packet);

  Stage& stage_;
  int size_;
  std::uint64_t connections_ = 0;
  std::vector<Way> paths_;
  std::vector<std::vector<Packet>> inboxes_;
  std::vector<Death> dead_;
};

}  // namespace closeranks::internal::simulation
