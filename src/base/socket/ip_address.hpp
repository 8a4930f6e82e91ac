#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/waiter.hpp"

namespace closeranks::internal {

/// IPv4 addresses are kept in their IPv6-mapped form.
struct IpAddress {
  std::array<std::uint8_t, 16> bytes{};
  /// The index of the interface behind which a link-local address lies. It holds on this host only.
  std::uint32_t scope = 0;

  /// A link-local address may name its scope, as in "fe80::1%eth0".
  static std::optional<IpAddress> parse(const std::string& text);
  /// Nothing for a family other than AF_INET and AF_INET6.
  static std::optional<IpAddress> from_sockaddr(const void* address);

  bool v4() const;
  bool loopback() const;
  /// Of IPv6 only. IPv4's need no scope.
  bool link_local() const;
  /// False for the wildcard and for multicast.
  bool unicast() const;
  std::string text() const;
  std::string text(std::uint16_t port) const;
  bool operator==(const IpAddress&) const = default;
};

/// An address and a port, as system calls take them.
struct SocketAddress {
  SocketAddress(const IpAddress& address, std::uint16_t port);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }

  sockaddr_storage storage{};
  socklen_t length;
};

/// Empty if the name is unknown. It blocks for as long as the resolver does.
std::vector<IpAddress> resolve(const std::string& name);
/// The same, but it can be interrupted, and is also empty once the waiter's time has run out.
std::vector<IpAddress> resolve(const std::string& name, const Waiter& waiter);

}  // namespace closeranks::internal
