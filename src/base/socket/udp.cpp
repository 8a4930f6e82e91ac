#include "base/socket/udp.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <span>

#include "base/descriptor_limit.hpp"

namespace closeranks::internal {
namespace {

Fd open_udp_socket(int family) {
  Fd made(socket(family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) note_if_out_of_descriptors(errno);
  return made;
}

template <class Raw>
bool bind_shared(const Fd& socket, const Raw& address) {
  const int yes = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEPORT, &yes, sizeof yes);
  return bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

template <class Raw>
void send_once(int family, const Raw& address, std::string_view bytes) {
  sendto(open_udp_socket(family).get(), bytes.data(), bytes.size(), 0,
         reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

}  // namespace

Fd share_udp_port(std::uint16_t port) {
  if (Fd both = open_udp_socket(AF_INET6)) {
    const int no = 0;
    setsockopt(both.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
    return bind_shared(both, sockaddr_in6{AF_INET6, htons(port)}) ? std::move(both) : Fd();
  }
  Fd v4 = open_udp_socket(AF_INET);
  return v4 && bind_shared(v4, sockaddr_in{AF_INET, htons(port)}) ? std::move(v4) : Fd();
}

void send_datagram(const IpAddress& address, std::uint16_t port, std::string_view bytes) {
  if (address.v4()) {
    sockaddr_in raw{AF_INET, htons(port)};
    const auto tail = std::span(address.bytes).last<sizeof raw.sin_addr>();
    std::memcpy(&raw.sin_addr, tail.data(), tail.size());
    return send_once(AF_INET, raw, bytes);
  }
  sockaddr_in6 raw{AF_INET6, htons(port)};
  std::memcpy(&raw.sin6_addr, address.bytes.data(), sizeof raw.sin6_addr);
  send_once(AF_INET6, raw, bytes);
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
