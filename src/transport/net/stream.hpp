#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/handles.hpp"

namespace closeranks::internal {

/// Bytes, in order, to and from one process. No method blocks or keeps a pointer that it was given.
/// write() and read() throw closeranks::Error only for a lasting fault of this process.
/// Calls on one stream never overlap; calls on different streams may.
class Stream {
 public:
  virtual ~Stream() = default;

  /// Takes as many bytes as it has room for, and returns their number.
  virtual std::size_t write(std::span<const iovec> parts) = 0;
  /// Gives as many bytes as have arrived, and returns their number.
  virtual std::size_t read(std::span<const iovec> parts) = 0;
  /// Whether the connection is over and read() has given all that will ever come.
  virtual bool ended() const = 0;
  /// Why the stream has ended. Empty if the peer closed it, or nothing more is known.
  virtual std::string failure() const { return {}; }
  /// How many of the last bytes written would be lost if this process ended now.
  virtual std::size_t unsent() = 0;
  /// The same, if the network also lost what it is carrying now.
  virtual std::size_t unacknowledged() { return unsent(); }
  /// Whether a small write leaves the process before write() returns, if all before it has arrived.
  virtual bool sends_at_once() const { return false; }

  /// Does not change during the stream's life.
  virtual int descriptor() const = 0;
  /// Returns the epoll events on descriptor() that will announce something to read, the end, or
  /// room to write if that is wanted. Zero means that there is something to do already.
  virtual std::uint32_t prepare_to_sleep(bool wants_room) = 0;
};

/// `socket` is connected to a peer that has proved who it is.
std::unique_ptr<Stream> make_tcp_stream(Fd socket);

}  // namespace closeranks::internal
