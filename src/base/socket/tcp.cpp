#include "base/socket/tcp.hpp"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/descriptor_limit.hpp"
#include "base/system.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kV4Offset = 12;
constexpr std::array<std::uint8_t, kV4Offset> kV4Prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

IpAddress from_v4(const in_addr& raw) {
  IpAddress address;
  std::ranges::copy(kV4Prefix, address.bytes.begin());
  std::memcpy(&address.bytes[kV4Offset], &raw, sizeof raw);
  return address;
}

struct SocketAddress {
  SocketAddress(const IpAddress& address, std::uint16_t port) {
    if (address.v4()) {
      sockaddr_in raw{AF_INET, htons(port)};
      std::memcpy(&raw.sin_addr, &address.bytes[kV4Offset], sizeof raw.sin_addr);
      std::memcpy(&storage, &raw, length = sizeof raw);
    } else {
      sockaddr_in6 raw{AF_INET6, htons(port)};
      std::memcpy(&raw.sin6_addr, address.bytes.data(), sizeof raw.sin6_addr);
      std::memcpy(&storage, &raw, length = sizeof raw);
    }
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t length;
};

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

}  // namespace

std::optional<IpAddress> IpAddress::parse(const std::string& text) {
  if (in_addr raw{}; inet_pton(AF_INET, text.c_str(), &raw) == 1) return from_v4(raw);
  if (IpAddress address; inet_pton(AF_INET6, text.c_str(), &address.bytes) == 1) return address;
  return std::nullopt;
}

std::optional<IpAddress> IpAddress::from_sockaddr(const void* address) {
  const int family = address == nullptr ? 0 : static_cast<const sockaddr*>(address)->sa_family;
  if (family == AF_INET) return from_v4(static_cast<const sockaddr_in*>(address)->sin_addr);
  if (family != AF_INET6) return std::nullopt;
  IpAddress result;
  std::memcpy(&result.bytes, &static_cast<const sockaddr_in6*>(address)->sin6_addr, sizeof bytes);
  return result;
}

bool IpAddress::v4() const { return std::equal(kV4Prefix.begin(), kV4Prefix.end(), bytes.begin()); }

bool IpAddress::loopback() const { return v4() ? bytes[kV4Offset] == 127 : *this == parse("::1"); }

bool IpAddress::link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }

std::string IpAddress::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(v4() ? AF_INET : AF_INET6, &bytes[v4() ? kV4Offset : 0], text.data(),
                   text.size());
}

std::string IpAddress::text(std::uint16_t port) const {
  return v4() ? concat(text(), ":", port) : concat("[", text(), "]:", port);
}

std::vector<IpAddress> resolve(const std::string& name) {
  if (const auto literal = IpAddress::parse(name)) return {*literal};
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  std::vector<IpAddress> addresses;
  errno = 0;
  if (getaddrinfo(name.c_str(), nullptr, &hints, &found) != 0) {
    note_if_out_of_descriptors(errno);
    return addresses;
  }
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = IpAddress::from_sockaddr(entry->ai_addr))
      addresses.push_back(*address);
  }
  freeaddrinfo(found);
  return addresses;
}

Fd listen_on_port(std::uint16_t port) {
  Fd listener = open_tcp_socket(AF_INET6);
  const SocketAddress everywhere(listener ? IpAddress() : from_v4({INADDR_ANY}), port);
  if (listener) {
    set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    listener = open_tcp_socket(AF_INET);
  }
  if (port != 0) set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(listener.get(), everywhere.get(), everywhere.length) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  if (errno == EADDRINUSE && port != 0) return {};
  throw_system_error("listen on a TCP port");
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
  Fd socket = open_tcp_socket(target.storage.ss_family);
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

}  // namespace closeranks::internal
