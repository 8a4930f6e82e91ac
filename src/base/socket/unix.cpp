#include "base/socket/unix.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/descriptor_limit.hpp"
#include "base/system.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kMostDescriptors = 4;

struct Address {
  explicit Address(const std::string& name) {
    const std::size_t copied = name.copy(raw.sun_path + 1, sizeof raw.sun_path - 1);
    length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&raw); }

  sockaddr_un raw{AF_UNIX, {}};
  socklen_t length;
};

struct Message {
  explicit Message(std::span<std::byte> packet) : body{packet.data(), packet.size()} {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec body;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostDescriptors * sizeof(int))> control{};
};

Fd open_socket(int type) {
  return {socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a socket"};
}

Fd if_same_user(Fd socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  const bool known = getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0;
  return known && peer.uid == geteuid() ? std::move(socket) : Fd();
}

}  // namespace

Fd listen_on(const std::string& name, int type) {
  Fd listener = open_socket(type);
  const Address address(name);
  if (bind(listener.get(), address.get(), address.length) != 0) {
    if (errno == EADDRINUSE) return {};
    throw_system_error("bind a Unix socket");
  }
  if (listen(listener.get(), SOMAXCONN) != 0) throw_system_error("listen on a Unix socket");
  return listener;
}

Fd accept_anyone(const Fd& listener) {
  Fd socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket) return socket;
  // The listener stays readable while descriptors are short, and its thread must not spin.
  if (note_if_out_of_descriptors(errno) || errno == ENOMEM) usleep(10'000);
  return {};
}

Fd accept_from(const Fd& listener) { return if_same_user(accept_anyone(listener)); }

Dialled dial(const std::string& name, int type) {
  Fd socket = open_socket(type);
  const Address address(name);
  if (connect(socket.get(), address.get(), address.length) == 0) {
    return {if_same_user(std::move(socket))};
  }
  if (errno != EAGAIN && errno != ECONNREFUSED) throw_system_error("connect a Unix socket");
  return {Fd(), errno == EAGAIN};
}

bool send_packet(const Fd& socket, std::span<const std::byte> packet,
                 std::span<const int> descriptors) {
  Message message({const_cast<std::byte*>(packet.data()), packet.size()});
  message.header.msg_controllen = descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size_bytes());
  if (cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
  }
  if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) >= 0) return true;
  note_if_out_of_descriptors(errno);
  return false;
}

Received receive_packet(const Fd& socket, std::span<std::byte>& packet,
                        std::vector<Fd>& descriptors) {
  Message message(packet);
  const ssize_t length = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC | MSG_TRUNC);
  if (length < 0) {
    return errno == EAGAIN || errno == EINTR ? Received::nothing_yet : Received::closed;
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    std::vector<int> numbers((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::copy_n(CMSG_DATA(rights), numbers.size() * sizeof(int),
                reinterpret_cast<unsigned char*>(numbers.data()));
    for (const int number : numbers) {
      if (!descriptors.emplace_back(number)) descriptors.pop_back();
    }
  }
  if (length == 0 || length > std::ssize(packet)) return Received::closed;
  packet = packet.first(length);
  return Received::packet;
}

}  // namespace closeranks::internal
