#pragma once

#include <poll.h>

#include <string>

#include "base/deadline.hpp"
#include "base/handles.hpp"
#include "transport/net/handshake.hpp"

namespace closeranks::internal {

/// A handshake on a socket, which may still be connecting. The socket closes by a reset, since the
/// peer may have taken it for a liveness connection, where a FIN means a death.
struct PendingConnection {
  PendingConnection(Fd socket, Handshake handshake, bool connected);

  pollfd interest() const {
    return {socket.get(), static_cast<short>(connected ? POLLIN : POLLOUT), 0};
  }

  /// Goes as far as it can, once poll() has reported interest().
  void advance();
  void answer(std::uint64_t number, Handshake::Decision decision = {});
  /// The socket, which closes by a FIN from now on.
  Fd release();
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
