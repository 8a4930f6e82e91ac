#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "base/handles.hpp"

// Non-blocking sockets in Linux's abstract namespace, whose names vanish with their owner. That
// namespace has no permissions, so both ends refuse a peer that runs as another user.
namespace closeranks::internal {

/// Empty if the name is taken. `type` is SOCK_STREAM or SOCK_SEQPACKET.
Fd listen_on(const std::string& name, int type);

/// From a listener of any family, with no check. Empty if nobody is waiting.
Fd accept_anyone(const Fd& listener);

/// Empty if nobody is waiting, or the caller was refused.
Fd accept_from(const Fd& listener);

struct Dialled {
  Fd socket;
  bool busy = false;  ///< Without a socket: somebody listens, but the queue is full.
};

Dialled dial(const std::string& name, int type);

/// False if the peer has gone or is not reading.
bool send_packet(const Fd& socket, std::span<const std::byte> packet,
                 std::span<const int> descriptors = {});

enum class Received { packet, nothing_yet, closed };

/// Narrows `packet` to what has come. A packet that is too long for it counts as a closed socket.
Received receive_packet(const Fd& socket, std::span<std::byte>& packet,
                        std::vector<Fd>& descriptors);

}  // namespace closeranks::internal
