#include "base/socket/listening_socket.hpp"

#include <sys/epoll.h>

#include "base/socket/tcp.hpp"
#include "base/socket/unix.hpp"
#include "base/system.hpp"

namespace closeranks::internal {

ListeningSocket ListeningSocket::on_port(const std::vector<IpAddress>& addresses,
                                         std::uint16_t port) {
  ListeningSocket listener;
  if (addresses.empty()) {
    if (Fd socket = listen_on_port(port)) listener.sockets_.push_back(std::move(socket));
  }
  if (addresses.size() > 1) {
    listener.epoll_ = Fd(epoll_create1(EPOLL_CLOEXEC), "create an epoll set");
  }
  for (const IpAddress& address : addresses) {
    const Fd& socket = listener.sockets_.emplace_back(listen_on_address(address, port));
    if (!socket) return {};
    port = port_of(socket);
    epoll_event event{EPOLLIN, {}};
    if (listener.epoll_ &&
        epoll_ctl(listener.epoll_.get(), EPOLL_CTL_ADD, socket.get(), &event) != 0) {
      throw_system_error("watch a socket");
    }
  }
  return listener;
}

ListeningSocket ListeningSocket::on_unix_socket(const std::string& name) {
  ListeningSocket listener;
  listener.same_user_only_ = true;
  if (Fd socket = listen_on(name, SOCK_STREAM)) listener.sockets_.push_back(std::move(socket));
  return listener;
}

std::uint16_t ListeningSocket::port() const { return port_of(sockets_.at(0)); }

// The sockets take turns, so that a crowd at one address cannot shut out another.
Fd ListeningSocket::accept() {
  for (std::size_t tried = 0; tried < sockets_.size(); ++tried) {
    const Fd& socket = sockets_[next_++ % sockets_.size()];
    if (Fd caller = same_user_only_ ? accept_from(socket) : accept_anyone(socket)) return caller;
  }
  return {};
}

}  // namespace closeranks::internal
