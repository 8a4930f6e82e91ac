#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/serialize.hpp"
#include "transport/net/flow.hpp"
#include "transport/net/stream.hpp"

namespace closeranks::internal {

/// The peer has sent a frame that breaks the protocol.
class ProtocolError : public Error {
 public:
  using Error::Error;
};

/// Cuts a stream into frames and hands each to its flow.
class FrameReader {
 public:
  class Recipient {
   public:
    /// Null if the frame's group has ended.
    virtual std::shared_ptr<Flow> flow_for(const FrameHeader& header) = 0;
    virtual void on_control(GroupId group, Bytes text) = 0;

   protected:
    ~Recipient() = default;
  };

  explicit FrameReader(Recipient& recipient) : recipient_(recipient) {}

  /// Reads once. False if nothing had arrived. Throws ProtocolError, or what the stream throws.
  bool read_from(Stream& stream);
  /// Once the stream has ended.
  void free_memory() {
    buffer_ = std::vector<std::byte>();
    message_ = Bytes();
    flow_.reset();
  }
  std::uint64_t bytes_read() const { return read_; }

 private:
  std::span<std::byte> room_for_body();
  void consume(ByteSpan bytes);
  void begin_frame();
  void end_frame();
  bool in_body() const { return header_bytes_ == sizeof header_; }

  Recipient& recipient_;
  std::vector<std::byte> buffer_;
  std::uint64_t read_ = 0;
  FrameHeader header_{};
  std::size_t header_bytes_ = 0;
  std::size_t body_left_ = 0;
  std::shared_ptr<Flow> flow_;
  Bytes message_;
};

}  // namespace closeranks::internal
