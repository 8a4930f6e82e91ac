#pragma once

#include <cstddef>
#include <limits>

#include "base/region.hpp"
#include "collectives/shm/adaptive_copy.hpp"
#include "numerics/reduce.hpp"

namespace closeranks::internal {

/// Moves the bytes of a call between its arrays and the slots, in the way that suits its size:
/// with ordinary or non-temporal stores, on one thread or several.
class CopyEngine {
 public:
  void tune(std::size_t stream_from, int threads) {
    stream_from_ = stream_from;
    idle_threads_ = threads;
  }

  /// `in_place` is whether the call reads what it writes, which brings that into the cache anyway.
  /// Only a `blocking` call leaves the rank's other cores idle.
  void begin(std::size_t input_bytes, std::size_t output_bytes, bool in_place, bool blocking);

  /// Whether results should go through a slot, so that deliver() can stream them.
  bool streams() const { return streams_; }
  /// Whether an elastic call's copy of its input is too large for the cache.
  bool streams_saved() const { return streams_saved_; }

  /// Stages the contiguous pieces of a broadcast.
  AdaptiveCopy& adaptive_copy() { return adaptive_copy_; }
  void stage(const Region& input, std::size_t offset, std::size_t bytes, std::byte* slot) const {
    threads_ == 1 ? input.read(offset, bytes, slot) : stage_together(input, offset, bytes, slot);
  }
  /// For a contiguous input: also copies the range to the same offset from `saved`.
  void stage_and_save(const Region& input, std::size_t offset, std::size_t bytes, std::byte* slot,
                      std::byte* saved) const;
  void deliver(const Region& output, std::size_t offset, std::size_t bytes,
               const std::byte* from) const {
    threads_ == 1 && !streams_ ? output.write(offset, bytes, from)
                               : deliver_large(output, offset, bytes, from);
  }
  /// To the same range of the output, through `scratch` if need be.
  void copy(const Region& input, const Region& output, std::size_t offset, std::size_t bytes,
            std::byte* scratch) const;
  /// Does a copy() and a deliver() of the same range at once, or returns false. Only streaming
  /// gains by that: within the caches, two plain copies can be far faster.
  bool copy_and_deliver(const Region& input, const Region& copied, const Region& delivered,
                        std::size_t offset, std::size_t bytes, const std::byte* from) const;
  void reduce(ReduceKernel kernel, const ReduceArgs& args, std::size_t item_size) const;

 private:
  void stage_together(const Region& input, std::size_t offset, std::size_t bytes,
                      std::byte* slot) const;
  void deliver_large(const Region& output, std::size_t offset, std::size_t bytes,
                     const std::byte* from) const;

  std::size_t stream_from_ = std::numeric_limits<std::size_t>::max();
  int idle_threads_ = 1;
  int threads_ = 1;
  bool streams_ = false;
  bool streams_saved_ = false;
  AdaptiveCopy adaptive_copy_;
};

}  // namespace closeranks::internal
