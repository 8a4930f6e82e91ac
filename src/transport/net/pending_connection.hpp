#pragma once

#include <poll.h>

#include <string>

#include "base/deadline.hpp"
#include "base/handles.hpp"
#include "transport/net/handshake.hpp"

namespace closeranks::internal {

/// A handshake on a socket, which may still be connecting.
struct PendingConnection {
  pollfd interest() const {
    return {socket.get(), static_cast<short>(connected ? POLLIN : POLLOUT), 0};
  }

  /// Goes as far as it can, once poll() has reported interest().
  void advance();
  void answer(bool take = true);
  bool failed() const { return error != 0 || handshake.state() == Handshake::State::failed; }
  std::string failure() const;

  Fd socket;
  Handshake handshake;
  bool connected;
  // For an accepted connection: when it is dropped, and when sooner if others are waiting.
  Deadline prove_by;
  Deadline prove_by_when_full;
  int error = 0;
};

}  // namespace closeranks::internal
