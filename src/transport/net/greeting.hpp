#pragma once

#include <poll.h>

#include <string>

#include "base/handles.hpp"
#include "base/time.hpp"
#include "transport/net/handshake.hpp"

namespace closeranks::internal {

/// A handshake on a socket, which may still be connecting.
struct Greeting {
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
  TimePoint started = Clock::now();
  int error = 0;
};

}  // namespace closeranks::internal
