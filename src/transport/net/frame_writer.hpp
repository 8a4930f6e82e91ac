#pragma once

#include <cstdint>
#include <list>
#include <memory>

#include "base/serialize.hpp"
#include "transport/net/flow.hpp"
#include "transport/net/stream.hpp"

namespace closeranks::internal {

/// Writes the frames of a link's flows, which take turns.
class FrameWriter {
 public:
  /// Puts the flow in line if it has anything to write.
  void offer(const std::shared_ptr<Flow>& flow);
  /// False if nothing could be written.
  bool write_to(Stream& stream, std::uint64_t receipt);
  /// Stops using the memory that `flow` was sending from. A frame that has begun still ends well.
  void release_memory_of(const Flow& flow);
  /// Once the stream has ended.
  void free_memory() { body_left_ = owned_body_ = Bytes(); }

  bool idle() const { return !current_ && line_.empty(); }
  bool busy_with(const Flow& flow) const { return current_.get() == &flow; }
  std::uint64_t bytes_written() const { return written_; }
  /// Where the latest frame starts.
  std::uint64_t earlier_frames_end() const { return earlier_frames_end_; }

 private:
  bool begin_frame(std::uint64_t receipt);
  void take_bulk(Flow& flow);

  std::list<std::shared_ptr<Flow>> line_;
  std::shared_ptr<Flow> current_;
  FrameHeader header_{};
  ByteSpan header_left_;
  ByteSpan body_left_;
  Bytes owned_body_;
  std::uint64_t written_ = 0;
  std::uint64_t earlier_frames_end_ = 0;
};

}  // namespace closeranks::internal
