#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/handles.hpp"

// All sockets made here are non-blocking and send without delay, as do those accepted from them.
namespace closeranks::internal {

/// IPv4 addresses are kept in their IPv6-mapped form.
struct IpAddress {
  std::array<std::uint8_t, 16> bytes{};

  static std::optional<IpAddress> parse(const std::string& text);
  /// Nothing for a family other than AF_INET and AF_INET6.
  static std::optional<IpAddress> from_sockaddr(const void* address);

  bool v4() const;
  bool loopback() const;
  bool link_local() const;
  std::string text() const;
  std::string text(std::uint16_t port) const;
  bool operator==(const IpAddress&) const = default;
};

/// Empty if the name is unknown. It blocks for as long as the resolver does.
std::vector<IpAddress> resolve(const std::string& name);

/// Listens on every address, IPv4 and IPv6. Empty if the port is taken; 0 takes any.
Fd listen_on_port(std::uint16_t port);
std::uint16_t port_of(const Fd& socket);

/// Nothing if the socket is not connected.
std::optional<IpAddress> peer_address_of(const Fd& socket);

/// The socket becomes writable when the attempt has ended. Empty, with errno set, if it fails at
/// once.
Fd start_connecting(const IpAddress& address, std::uint16_t port);
/// The errno with which the attempt ended, or 0.
int connection_error(const Fd& socket);

}  // namespace closeranks::internal
