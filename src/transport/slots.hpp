#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/system.hpp"
#include "transport/wake_list.hpp"

namespace closeranks::internal {

/// Three words that a rank publishes with each step. The layer above gives them their meaning.
using Stamp = std::array<std::uint64_t, 3>;

/// Lets the ranks of a host move in lockstep. In a step each rank fills its slot, publishes it,
/// waits until all have arrived, and reads the slots of the others.
///
/// A rank has two slots and alternates between them. Nobody publishes step s + 1 before it has
/// finished reading step s, so once all have arrived at s + 1 the slots of s are free again.
class Slots {
 public:
  /// Payloads up to this size share a cache line with the flag.
  static constexpr std::size_t kInlineBytes = 32;

  static std::size_t bytes(std::size_t ranks);

  Slots(std::byte* memory, int rank, Peers peers);

  int rank() const { return rank_; }
  int size() const { return size_; }
  std::size_t capacity() const { return capacity_; }

  /// Where to put `bytes` for the next step. It may also serve as scratch space until then.
  std::byte* outbox(std::size_t bytes) const { return payload(header(rank_, step_ + 1), bytes); }

  void publish(const Stamp& stamp) {
    Header& mine = header(rank_, ++step_);
    mine.stamp = stamp;
    mine.step.store(step_);
    awaited_ = 0;
    // Only the last to arrive has anything to wake the others for.
    if (all_arrived()) {
      for (int other = 0; other < size_; ++other) sleepers_.wake(other);
    }
  }

  /// Goes back to before publish(), for a caller that will publish the very same bytes again.
  void rewind() { --step_; }

  bool all_arrived() {
    while (awaited_ < size_ && arrived(awaited_)) ++awaited_;
    return awaited_ == size_;
  }
  std::vector<int> absent() const;
  /// Asks for the doorbell to be rung when all have arrived.
  void arm(Sleepers kind) { sleepers_.arm(rank_, kind); }

  /// What `rank` published in this step. `bytes` must be what it passed to outbox().
  const std::byte* inbox(int rank, std::size_t bytes) const {
    return payload(header(rank, step_), bytes);
  }
  const Stamp& stamp(int rank) const { return header(rank, step_).stamp; }

 private:
  struct alignas(kCacheLine) Header {
    std::atomic<std::uint64_t> step;
    Stamp stamp;
    std::array<std::byte, kInlineBytes> small_payload;
  };
  static_assert(sizeof(Header) == kCacheLine);

  static std::size_t capacity_for(std::size_t ranks);
  static std::size_t stride_for(std::size_t ranks);

  Header& header(int rank, std::uint64_t step) const {
    return *reinterpret_cast<Header*>(slots_ + (2 * rank + step % 2) * stride_);
  }
  static std::byte* payload(Header& header, std::size_t bytes) {
    return bytes <= kInlineBytes ? header.small_payload.data()
                                 : reinterpret_cast<std::byte*>(&header + 1);
  }
  bool arrived(int rank) const { return rank == rank_ || header(rank, step_).step.load() == step_; }

  WakeList sleepers_;
  std::byte* slots_;
  std::size_t capacity_;
  std::size_t stride_;
  std::uint64_t step_ = 0;
  int rank_;
  int size_;
  int awaited_ = 0;  ///< All ranks below this one have arrived.
};

}  // namespace closeranks::internal
