#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/handles.hpp"

namespace closeranks::internal::ucx {

struct Greeting {
  /// Random, and carried by every message for the greeting's sender.
  std::uint64_t token;
  std::string worker_address;
};

/// Exchanges greetings over a socket, which afterwards serves only to show that a side has gone.
class WireUp {
 public:
  /// The socket's events go to the epoll set `watcher`, marked with our token.
  WireUp(Fd socket, const Fd& watcher, const Greeting& ours);

  /// For each event. Returns the peer's greeting, once.
  std::optional<Greeting> advance();
  bool peer_gone() const { return peer_gone_; }
  void hang_up();

 private:
  void send_some();
  void receive_some();

  Fd socket_;
  int watcher_;
  std::string unsent_;
  std::string received_;
  bool greeted_ = false;
  bool peer_gone_ = false;
};

}  // namespace closeranks::internal::ucx
