#pragma once

#include <cstdint>
#include <vector>

#include "base/handles.hpp"
#include "base/socket/ip_address.hpp"

namespace closeranks::internal {

/// Listening sockets that serve as one: a TCP port on some addresses, or a Unix socket.
class ListeningSocket {
 public:
  ListeningSocket() = default;
  /// On all of this host's addresses if `addresses` is empty. Port 0 takes any. Empty if the port
  /// is taken.
  static ListeningSocket on_port(const std::vector<IpAddress>& addresses, std::uint16_t port);
  /// For this user's processes. Empty if the name is taken.
  static ListeningSocket on_unix_socket(const std::string& name);

  explicit operator bool() const { return !sockets_.empty(); }
  /// Readable while somebody is waiting.
  int descriptor() const { return epoll_ ? epoll_.get() : sockets_.at(0).get(); }
  std::uint16_t port() const;
  /// Empty if nobody is waiting.
  Fd accept();

 private:
  std::vector<Fd> sockets_;
  Fd epoll_;  ///< Only for several sockets.
  bool same_user_only_ = false;
  std::size_t next_ = 0;
};

}  // namespace closeranks::internal
