#include "base/socket/tcp.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "base/system.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

void set_option(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// Empty if this host lacks the family.
Fd open_tcp_socket(int family) {
  Fd made(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made && errno != EAFNOSUPPORT) throw_system_error("open a TCP socket");
  if (made) set_option(made, IPPROTO_TCP, TCP_NODELAY, 1);
  return made;
}

/// Empty if the port is taken.
Fd start_listening(Fd listener, const IpAddress& address, std::uint16_t port) {
  if (port != 0) set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  const SocketAddress place(address, port);
  if (bind(listener.get(), place.get(), place.length) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  const int error = errno;
  if (error == EADDRINUSE && port != 0) return {};
  const std::string action = concat("listen on ", address.text(port));
  errno = error;
  throw_system_error(action.c_str());
}

}  // namespace

Fd listen_on_port(std::uint16_t port) {
  Fd both = open_tcp_socket(AF_INET6);
  if (!both) {
    return start_listening(open_tcp_socket(AF_INET), IpAddress::parse("0.0.0.0").value(), port);
  }
  set_option(both, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return start_listening(std::move(both), IpAddress(), port);
}

Fd listen_on_address(const IpAddress& address, std::uint16_t port) {
  Fd listener = open_tcp_socket(address.v4() ? AF_INET : AF_INET6);
  // A new IPv6 address cannot be bound otherwise until the host has found it unique.
  set_option(listener, IPPROTO_IP, IP_FREEBIND, 1);
  return start_listening(std::move(listener), address, port);
}

std::uint16_t port_of(const Fd& socket) {
  sockaddr_in6 address{};  // The port has the same place in both families.
  socklen_t length = sizeof address;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length);
  return ntohs(address.sin6_port);
}

std::optional<IpAddress> peer_address_of(const Fd& socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  if (getpeername(socket.get(), reinterpret_cast<sockaddr*>(&address), &length) != 0) return {};
  return IpAddress::from_sockaddr(&address);
}

Fd start_connecting(const IpAddress& address, std::uint16_t port) {
  const SocketAddress target(address, port);
  Fd socket = open_tcp_socket(target.family());
  // The kernel may pick a port that a store is about to listen on, which this option leaves free.
  if (socket) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (!socket || connect(socket.get(), target.get(), target.length) == 0 || errno == EINPROGRESS) {
    return socket;
  }
  const int error = errno;
  socket.reset();
  errno = error;
  return socket;
}

int connection_error(const Fd& socket) {
  int error = 0;
  socklen_t length = sizeof error;
  return getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length) == 0 ? error : errno;
}

std::string describe_errno(int error) {
  return concat(std::generic_category().message(error), ", errno ", error);
}

void close_by_reset(const Fd& socket, bool reset) {
  const linger option{reset ? 1 : 0, 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &option, sizeof option);
}

void probe_while_idle(const Fd& socket) {
  constexpr int kSeconds = 2;
  constexpr int kMostProbes = 127;  // The kernel's limit, so that an outage may last four minutes.
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, kSeconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, kSeconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kMostProbes);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

}  // namespace closeranks::internal
