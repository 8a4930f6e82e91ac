#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <memory>

#include "base/serialize.hpp"
#include "transport/net/frame.hpp"
#include "transport/net/stream.hpp"

namespace closeranks::internal {

/// One direction of a connection, in memory, where a fuzzer can meddle with it.
struct Pipe {
  void forge_frame(FrameHeader header, ByteSpan body) {
    header.length = static_cast<std::uint32_t>(body.size());
    put(bytes, header);
    append(bytes, body);
  }

  std::size_t waiting() const { return bytes.size() - consumed; }

  Bytes bytes;
  std::size_t consumed = 0;
  std::size_t piece = SIZE_MAX;  ///< The most that one read or write moves.
  bool closed = false;
};

class PipeStream final : public Stream {
 public:
  PipeStream(Pipe& incoming, Pipe& outgoing) : incoming_(incoming), outgoing_(outgoing) {}
  ~PipeStream() override { outgoing_.closed = true; }

  std::size_t write(std::span<const iovec> parts) override {
    std::size_t moved = 0;
    if (outgoing_.closed) return 0;
    for (const iovec& part : parts) {
      const std::size_t count = std::min(part.iov_len, outgoing_.piece - moved);
      append(outgoing_.bytes, {static_cast<const std::byte*>(part.iov_base), count});
      moved += count;
    }
    return moved;
  }

  std::size_t read(std::span<const iovec> parts) override {
    std::size_t moved = 0;
    for (const iovec& part : parts) {
      const std::size_t count =
          std::min({part.iov_len, incoming_.piece - moved, incoming_.waiting()});
      std::copy_n(incoming_.bytes.data() + incoming_.consumed, count,
                  static_cast<std::byte*>(part.iov_base));
      incoming_.consumed += count;
      moved += count;
    }
    return moved;
  }

  bool ended() const override { return incoming_.closed && incoming_.waiting() == 0; }
  std::size_t unsent() override { return 0; }
  int descriptor() const override { return -1; }
  std::uint32_t prepare_to_sleep(bool /*wants_room*/) override { return EPOLLIN; }

 private:
  Pipe& incoming_;
  Pipe& outgoing_;
};

}  // namespace closeranks::internal
