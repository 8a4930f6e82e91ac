#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "platform/network/interfaces.hpp"
#include "transport/shm/endpoint.hpp"

// The addresses and settings that ranks exchange. Each decode() throws closeranks::Error, with a
// message that completes "rank N ...".
namespace closeranks::internal {

struct PeerInfo {
  std::string encode() const;
  static PeerInfo decode(const std::string& text);

  std::uint64_t size;
  std::uint64_t communicator;  ///< Rank 0's value is the new communicator's id.
  std::uint16_t shared_memory;
  std::uint16_t encrypt;
  Fabric fabric;
  std::uint64_t elastic;
  Address address;
  std::uint64_t key_check;  ///< Tells a neighbour with another CLOSERANKS_JOB from a dead one.
};

/// Exchanged in a second round, and only if the job needs the network.
struct NetAddress {
  std::string encode() const;
  static NetAddress decode(const std::string& text);

  std::uint16_t port;
  std::uint64_t network_namespace;
  IpAddress within_namespace;  ///< Where a process of the same network namespace dials.
  std::vector<OfferedAddress> addresses;
};

/// Both parts in one message, for an exchange that has no second round.
struct FullPeerInfo {
  std::string encode() const;
  static FullPeerInfo decode(const std::string& text);

  PeerInfo info;
  std::optional<NetAddress> network;
};

}  // namespace closeranks::internal
