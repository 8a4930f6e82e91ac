#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/handles.hpp"
#include "base/socket/ip_address.hpp"

namespace closeranks::internal {

/// Non-blocking, on every address, IPv4 and IPv6. Processes of one user can share the port, and
/// each datagram then goes to one of them. Empty if the port cannot be had.
Fd share_udp_port(std::uint16_t port);
/// The same on one address of this host.
Fd share_udp_port(const IpAddress& address, std::uint16_t port);

/// From a new port each time, so that repeats reach all who share `port`. Failures are ignored.
void send_datagram(const IpAddress& address, std::uint16_t port, std::string_view bytes);

/// The address from which this host would send to `destination`. Nothing if it has no route.
std::optional<IpAddress> source_address_for(const IpAddress& destination);

struct Datagram {
  IpAddress sender;
  std::string bytes;
};

/// Nothing if none waits. One that is longer than `longest` comes back empty.
std::optional<Datagram> receive_datagram(const Fd& socket, std::size_t longest);

}  // namespace closeranks::internal
