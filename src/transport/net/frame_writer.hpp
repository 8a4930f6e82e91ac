#pragma once

#include <cstdint>
#include <list>
#include <memory>

#include "base/serialize.hpp"
#include "transport/net/flow.hpp"
#include "transport/net/stream.hpp"

namespace closeranks::internal {

/// Writes the frames of a link's flows, which take turns. It keeps each frame until the peer has
/// acknowledged it, and so can replay what a broken connection has lost. A position is a count of
/// bytes since the link began.
class FrameWriter {
 public:
  explicit FrameWriter(Receipt& receipt) : receipt_(receipt) {}
  FrameWriter(const FrameWriter&) = delete;
  FrameWriter& operator=(const FrameWriter&) = delete;

  /// Puts the flow in line if it has anything to write.
  void offer(const std::shared_ptr<Flow>& flow);
  /// False if nothing could be written. Throws closeranks::Error for a fault of this process.
  bool write_to(Stream& stream);
  bool has_output() const;

  /// For a new connection, on which no frame is written before replay_from().
  void restart();
  /// These two throw ProtocolError for a position that the peer cannot have reached.
  void replay_from(std::uint64_t position);
  void acknowledge(std::uint64_t position);

  /// Stops using the memory that `flow` was sending from. Frames that have begun still end well.
  void release_memory_of(Flow& flow);
  /// The link has ended, and the bytes up to `position` count as sent.
  void finish(std::uint64_t position);

  /// Whether the present connection has been given all that there is.
  bool idle() const { return resumed_ && next_ == frames_.end() && line_.empty(); }
  bool resumed() const { return resumed_; }
  std::uint64_t written() const { return written_; }
  std::uint64_t acknowledged() const { return acknowledged_; }
  /// Where the latest frame starts.
  std::uint64_t earlier_frames_end() const { return frames_.empty() ? end_ : frames_.back().start; }

 private:
  struct Frame {
    std::uint64_t end() const { return start + sizeof header + header.length; }

    FrameHeader header;
    std::uint64_t start;
    std::shared_ptr<Flow> flow;  ///< Null for a receipt.
    ByteSpan body;               ///< Empty if memory ran out.
    Bytes copy;
    bool lent = false;            ///< Whether the body is still in the memory of a call.
    std::uint64_t flow_position;  ///< Where a lent body ends among the flow's bulk bytes.
  };

  bool may_write(const Flow& flow) const;
  bool begin_frame();
  static void fill(Frame& frame, const std::shared_ptr<Flow>& flow);
  static void take_bulk(Frame& frame, const std::shared_ptr<Flow>& flow);
  bool write_frame(Stream& stream);
  void drop_frames_before(std::uint64_t position);

  Receipt& receipt_;
  std::list<std::shared_ptr<Flow>> line_;
  std::list<Frame> frames_;  ///< Those that the peer has not acknowledged in full.
  std::list<Frame>::iterator next_ = frames_.end();  ///< The first that is not all written.
  std::uint64_t acknowledged_ = 0;
  std::uint64_t written_ = 0;
  std::uint64_t end_ = 0;  ///< Of the latest frame.
  std::uint64_t offset_ = 0;
  ByteSpan offset_left_;  ///< What is left to write of `offset_`, which starts a connection.
  bool resumed_ = false;
};

}  // namespace closeranks::internal
