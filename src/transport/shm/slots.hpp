#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/system.hpp"
#include "transport/shm/wake_list.hpp"

namespace closeranks::internal {

/// Three words that a rank publishes with each step. The layer above gives them their meaning.
using StepHeader = std::array<std::uint64_t, 3>;

/// Lets the ranks of a host move in lockstep. In a step each rank fills its slot, publishes it,
/// waits until all have arrived, and reads the slots of the others.
///
/// A rank has two slots and alternates between them. Nobody publishes step s + 1 before it has
/// finished reading step s, so once all have arrived at s + 1 the slots of s are free again.
class Slots {
 public:
  /// Payloads up to this size share a cache line with the flag.
  static constexpr std::size_t kInlineBytes = 32;

  /// For slots in which two ranks have room for a `piece` each step.
  static std::size_t bytes(std::size_t ranks, std::size_t piece);

  /// `memory` has a size that bytes() gave. The rank touches its headers first, and is the first to
  /// write its slots, so the kernel puts them on its NUMA node.
  Slots(std::span<std::byte> memory, int rank, Peers peers);

  /// For two ranks, both before their first step: each then fills the slot that it read two steps
  /// ago. Its cache holds those lines already, so they cross between the cores once and not twice.
  /// Nothing may read a slot once its step is over.
  void trade_slots() { trading_ = 1; }
  /// Both ranks: the slots of this step stay with those who filled them.
  void keep_slots() { next_traded_[step_ % 2] = traded_; }

  int rank() const { return rank_; }
  int size() const { return size_; }
  std::size_t capacity() const { return capacity_; }

  /// Where to put `bytes` for the next step. It may also serve as scratch space until then.
  std::byte* outbox(std::size_t bytes) const {
    return payload(rank_, step_ + 1, next_traded_[(step_ + 1) % 2], bytes);
  }

  void publish(const StepHeader& stamp) {
    Header& mine = header(rank_, ++step_);
    traded_ = next_traded_[step_ % 2];
    next_traded_[step_ % 2] = traded_ ^ trading_;
    mine.stamp = stamp;
    mine.step.store(step_);
    awaited_ = 0;
    sleepers_.process(rank_).publish_cpu();
    // Only the last to arrive has anything to wake the others for.
    if (all_arrived()) {
      for (int other = 0; other < size_; ++other) sleepers_.wake(other);
    }
  }

  /// Goes back to before publish(), for a caller that will publish the very same bytes again.
  void rewind() {
    keep_slots();
    --step_;
  }

  bool all_arrived() {
    while (awaited_ < size_ && arrived(awaited_)) ++awaited_;
    return awaited_ == size_;
  }
  /// After all_arrived() has said no: the flag of a rank that has not, which then reaches step().
  const std::atomic<std::uint64_t>& awaited_flag() const { return header(awaited_, step_).step; }
  std::uint64_t step() const { return step_; }
  /// Whether a rank that has not arrived last ran on the calling thread's CPU.
  bool absent_rank_needs_cpu() const {
    const int cpu = sched_getcpu();
    for (int rank = awaited_; rank < size_; ++rank) {
      if (sleepers_.process(rank).last_ran_on(cpu) && !arrived(rank)) return true;
    }
    return false;
  }
  std::vector<int> absent() const;
  /// Asks for the doorbell to be rung when all have arrived.
  void arm(Sleepers kind) { sleepers_.arm(rank_, kind); }
  void disarm(Sleepers kind) { sleepers_.disarm(rank_, kind); }

  /// What `rank` published in this step. `bytes` must be what it passed to outbox().
  const std::byte* inbox(int rank, std::size_t bytes) const {
    return payload(rank, step_, traded_, bytes);
  }
  const StepHeader& stamp(int rank) const { return header(rank, step_).stamp; }

 private:
  struct alignas(kCacheLine) Header {
    std::atomic<std::uint64_t> step;
    StepHeader stamp;
    std::array<std::byte, kInlineBytes> small_payload;
  };
  static_assert(sizeof(Header) == kCacheLine);

  /// Beside its capacity, a slot has a header and a spare line, which keeps the prefetcher from
  /// pairing the next header with its data.
  static constexpr std::size_t kOverhead = 2 * kCacheLine;

  Header& header(int rank, std::uint64_t step) const {
    return *reinterpret_cast<Header*>(slots_ + (2 * rank + step % 2) * stride_);
  }
  std::byte* payload(int rank, std::uint64_t step, int traded, std::size_t bytes) const {
    return bytes <= kInlineBytes ? header(rank, step).small_payload.data()
                                 : reinterpret_cast<std::byte*>(&header(rank ^ traded, step) + 1);
  }
  bool arrived(int rank) const { return rank == rank_ || header(rank, step_).step.load() == step_; }

  WakeList sleepers_;
  std::byte* slots_;
  std::size_t stride_;
  std::size_t capacity_;
  std::uint64_t step_ = 0;
  int rank_;
  int size_;
  int awaited_ = 0;  ///< All ranks below this one have arrived.
  // Each of these is 0 or 1.
  int trading_ = 0;
  int traded_ = 0;  ///< Whether in this step each rank has filled the other's slot.
  std::array<int, 2> next_traded_{};
};

}  // namespace closeranks::internal
