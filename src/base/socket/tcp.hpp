#pragma once

#include <cstdint>
#include <optional>

#include "base/handles.hpp"
#include "base/socket/ip_address.hpp"

// All sockets made here are non-blocking and send without delay, as do those accepted from them.
namespace closeranks::internal {

/// Listens on every address, IPv4 and IPv6. Empty if the port is taken; 0 takes any.
Fd listen_on_port(std::uint16_t port);
/// The same on one address of this host.
Fd listen_on_address(const IpAddress& address, std::uint16_t port);
std::uint16_t port_of(const Fd& socket);

/// Nothing if the socket is not connected.
std::optional<IpAddress> peer_address_of(const Fd& socket);

/// The socket becomes writable when the attempt has ended. Empty, with errno set, if it fails at
/// once.
Fd start_connecting(const IpAddress& address, std::uint16_t port);
/// The errno with which the attempt ended, or 0.
int connection_error(const Fd& socket);

/// Turns on TCP keepalive, so that no firewall forgets the connection.
void probe_while_idle(const Fd& socket);

/// Chooses how the peer learns that `socket` has been closed, whether by this process or its death.
void close_by_reset(const Fd& socket, bool reset);

/// Such as "Connection refused, errno 111".
std::string describe_errno(int error);

}  // namespace closeranks::internal
