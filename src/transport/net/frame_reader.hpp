#pragma once

#include <cstdint>
#include <memory>

#include "base/serialize.hpp"
#include "transport/net/flow.hpp"
#include "transport/net/stream.hpp"

namespace closeranks::internal {

/// Cuts a link's bytes into frames and hands each to its flow. A frame may span connections.
class FrameReader {
 public:
  class Recipient {
   public:
    /// A new connection has begun, and the peer has read up to `position` from the earlier ones.
    virtual void on_resume(std::uint64_t position) = 0;
    virtual void on_receipt(std::uint64_t position) = 0;
    /// Null if the frame's group has ended.
    virtual std::shared_ptr<Flow> flow_for(const FrameHeader& header) = 0;
    virtual void on_control(GroupId group, Bytes text) = 0;

   protected:
    ~Recipient() = default;
  };

  explicit FrameReader(Recipient& recipient) : recipient_(recipient) {}

  /// Reads once. False if nothing had arrived. Throws ProtocolError, or what the stream throws.
  bool read_from(Stream& stream);
  /// For a new connection.
  void restart() { offset_bytes_ = 0; }
  /// Once the link has ended.
  void free_memory() {
    message_ = Bytes();
    flow_.reset();
  }
  Receipt& receipt() { return receipt_; }

 private:
  bool read_offset(Stream& stream);
  void count_body(std::size_t bytes);
  std::span<std::byte> room_for_body();
  void consume(ByteSpan bytes);
  void begin_frame();
  void end_frame();
  bool in_body() const { return header_bytes_ == sizeof header_; }

  Recipient& recipient_;
  Receipt receipt_;
  std::uint64_t offset_ = 0;
  std::size_t offset_bytes_ = 0;
  FrameHeader header_{};
  std::size_t header_bytes_ = 0;
  std::size_t body_left_ = 0;
  std::shared_ptr<Flow> flow_;
  Bytes message_;
};

}  // namespace closeranks::internal
