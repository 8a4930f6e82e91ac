#include "collectives/shm/copy_engine.hpp"

#include <algorithm>
#include <array>

#include "base/copy.hpp"
#include "base/thread_pool.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {

void CopyEngine::begin(std::size_t input_bytes, std::size_t output_bytes, bool in_place,
                       bool blocking) {
  streams_ = !in_place && output_bytes >= stream_from_;
  streams_saved_ = input_bytes >= stream_from_;
  const bool large = std::max(input_bytes, output_bytes) >= tuning::kSmallestCallForThreads;
  threads_ = large && blocking ? idle_threads_ : 1;
}

void CopyEngine::stage_together(const Region& input, std::size_t offset, std::size_t bytes,
                                std::byte* slot) const {
  ThreadPool::share(threads_, bytes, [&](std::size_t start, std::size_t part) {
    input.read(offset + start, part, slot + start);
  });
}

void CopyEngine::stage_and_save(const Region& input, std::size_t offset, std::size_t bytes,
                                std::byte* slot, std::byte* saved) const {
  if (bytes == 0) return;
  const auto copy = [&](std::size_t start, std::size_t part) {
    copy_twice(slot + start, saved + offset + start, input.at(offset + start), part,
               streams_saved_);
  };
  threads_ == 1 ? copy(0, bytes) : ThreadPool::share(threads_, bytes, copy);
}

void CopyEngine::deliver_large(const Region& output, std::size_t offset, std::size_t bytes,
                               const std::byte* from) const {
  if (bytes == 0) return;
  const auto write = [&](std::size_t start, std::size_t part) {
    if (!streams_ || !output.contiguous()) return output.write(offset + start, part, from + start);
    stream_bytes(output.at(offset + start), from + start, part);
  };
  threads_ == 1 ? write(0, bytes) : ThreadPool::share(threads_, bytes, write);
}

void CopyEngine::copy(const Region& input, const Region& output, std::size_t offset,
                      std::size_t bytes, std::byte* scratch) const {
  if (bytes == 0 || input.same_as(output)) return;
  if (input.contiguous()) return deliver(output, offset, bytes, input.at(offset));
  if (output.contiguous()) return stage(input, offset, bytes, output.at(offset));
  stage(input, offset, bytes, scratch);
  deliver(output, offset, bytes, scratch);
}

bool CopyEngine::copy_and_deliver(const Region& input, const Region& copied,
                                  const Region& delivered, std::size_t offset, std::size_t bytes,
                                  const std::byte* from) const {
  if (!streams_ || bytes == 0 || threads_ != 1 || input.bytes() != delivered.bytes() ||
      !input.contiguous() || !copied.contiguous() || !delivered.contiguous() ||
      input.same_as(copied) || input.same_as(delivered)) {
    return false;
  }
  stream_both({copied.at(offset), input.at(offset)}, {delivered.at(offset), from}, bytes);
  return true;
}

void CopyEngine::reduce(ReduceKernel kernel, const ReduceArgs& args, std::size_t item_size) const {
  // With more ranks than this, a shard is too short to divide.
  constexpr int kMostSources = tuning::kLargestSlot / tuning::kSmallestPartForAThread;
  if (threads_ == 1 || args.source_count > kMostSources) return kernel(args);
  ThreadPool::share(threads_, args.count * item_size, [&](std::size_t start, std::size_t part) {
    std::array<const std::byte*, kMostSources> sources{};
    for (int rank = 0; rank < args.source_count; ++rank) sources[rank] = args.sources[rank] + start;
    kernel({sources.data(), args.source_count, part / item_size, args.output + start,
            args.copy == nullptr ? nullptr : args.copy + start, args.factors,
            args.saved == nullptr ? nullptr : args.saved + start, args.streams_saved});
  });
}

}  // namespace closeranks::internal
