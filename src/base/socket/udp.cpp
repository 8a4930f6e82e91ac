#include "base/socket/udp.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>

#include "base/descriptor_limit.hpp"

namespace closeranks::internal {
namespace {

Fd open_udp_socket(int family) {
  Fd made(socket(family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) note_if_out_of_descriptors(errno);
  return made;
}

Fd bind_shared(Fd socket, const IpAddress& address, std::uint16_t port) {
  const int yes = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEPORT, &yes, sizeof yes);
  const SocketAddress place(address, port);
  return socket && bind(socket.get(), place.get(), place.length) == 0 ? std::move(socket) : Fd();
}

}  // namespace

Fd share_udp_port(std::uint16_t port) {
  Fd both = open_udp_socket(AF_INET6);
  if (!both) return share_udp_port(IpAddress::parse("0.0.0.0").value(), port);
  const int no = 0;
  setsockopt(both.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
  return bind_shared(std::move(both), IpAddress(), port);
}

Fd share_udp_port(const IpAddress& address, std::uint16_t port) {
  return bind_shared(open_udp_socket(address.v4() ? AF_INET : AF_INET6), address, port);
}

void send_datagram(const IpAddress& address, std::uint16_t port, std::string_view bytes) {
  const SocketAddress target(address, port);
  sendto(open_udp_socket(target.family()).get(), bytes.data(), bytes.size(), 0, target.get(),
         target.length);
}

// Connecting a UDP socket chooses a route and sends nothing.
std::optional<IpAddress> source_address_for(const IpAddress& destination) {
  const SocketAddress target(destination, 1);
  const Fd socket = open_udp_socket(target.family());
  sockaddr_storage source{};
  socklen_t length = sizeof source;
  if (connect(socket.get(), target.get(), target.length) != 0 ||
      getsockname(socket.get(), reinterpret_cast<sockaddr*>(&source), &length) != 0) {
    return std::nullopt;
  }
  return IpAddress::from_sockaddr(&source);
}

std::optional<Datagram> receive_datagram(const Fd& socket, std::size_t longest) {
  std::string bytes(longest, '\0');
  sockaddr_storage sender{};
  socklen_t sender_length = sizeof sender;
  const ssize_t length = recvfrom(socket.get(), bytes.data(), longest, MSG_TRUNC,
                                  reinterpret_cast<sockaddr*>(&sender), &sender_length);
  if (length < 0) return std::nullopt;
  bytes.resize(length > std::ssize(bytes) ? 0 : static_cast<std::size_t>(length));
  return Datagram{IpAddress::from_sockaddr(&sender).value_or(IpAddress()), std::move(bytes)};
}

}  // namespace closeranks::internal
