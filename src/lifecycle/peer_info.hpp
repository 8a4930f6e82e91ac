#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "base/socket/tcp.hpp"
#include "transport/shm/endpoint.hpp"

// What ranks leave in the store. Each decode() throws closeranks::Error, with a message that
// completes "rank N ...".
namespace closeranks::internal {

struct PeerInfo {
  std::string encode() const;
  static PeerInfo decode(const std::string& text);

  std::uint64_t size;
  std::uint64_t communicator;  ///< Rank 0's names the new communicator.
  std::uint32_t shared_memory;
  Fabric fabric;
  std::uint64_t elastic;
  Address address;
};

/// A second peer info, which only ranks that need the network leave.
struct NetAddress {
  std::string encode() const;
  static NetAddress decode(const std::string& text);

  std::uint16_t port;
  bool has_rdma;
  std::vector<IpAddress> addresses;
};

/// Both peer infos, for ranks that get no second chance to ask.
struct FullPeerInfo {
  std::string encode() const;
  static FullPeerInfo decode(const std::string& text);

  PeerInfo info;
  std::optional<NetAddress> network;
};

}  // namespace closeranks::internal
