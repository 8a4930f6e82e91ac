#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/system.hpp"
#include "transport/shm/wake_list.hpp"

namespace closeranks::internal {

/// Carries bounded frames, in order, between any two ranks of a host: one ring for each ordered
/// pair. A ring takes memory only once it is used. A frame outlives its sender.
class Rings {
 public:
  static std::size_t bytes(std::size_t ranks);
  /// The part of that which is used even if no frame is ever sent.
  static std::size_t header_bytes(std::size_t ranks);

  Rings(std::byte* memory, int rank, Peers peers);

  std::size_t largest_frame() const { return capacity_ / 4 - kPrefixBytes; }

  /// Room for the next frame to `destination`, or null while the ring is full.
  std::byte* reserve(int destination, std::size_t bytes);
  /// Hands over the frame that was last reserved.
  void commit(int destination);

  /// The oldest frame from `source`; empty if there is none.
  std::span<const std::byte> peek(int source);
  /// Frees the frame that peek() returned.
  void pop(int source);

  /// Asks for the doorbell to be rung when a frame arrives or room is freed.
  void arm(Sleepers kind) { sleepers_.arm(rank_, kind); }
  void disarm(Sleepers kind) { sleepers_.disarm(rank_, kind); }
  const Peer& process(int rank) const { return sleepers_.process(rank); }

 private:
  /// Each frame follows its length. Length zero says that the next frame is at the ring's start.
  static constexpr std::size_t kPrefixBytes = sizeof(std::uint64_t);

  /// Bytes ever written and read, each on the cache line of the rank that advances it.
  struct Counters {
    alignas(kCacheLine) std::atomic<std::uint64_t> written;
    alignas(kCacheLine) std::atomic<std::uint64_t> read;
  };
  /// This rank's own view of its two rings with one peer.
  struct Cursors {
    std::uint64_t written = 0;
    std::uint64_t reserved = 0;
    std::uint64_t room_until = 0;
    std::uint64_t read = 0;
  };

  static std::size_t capacity_for(std::size_t ranks);
  static std::size_t footprint(std::size_t bytes) {
    return round_up(kPrefixBytes + bytes, kCacheLine);
  }
  std::size_t pair(int source, int destination) const {
    return source * cursors_.size() + destination;
  }
  std::uint64_t& length_at(std::size_t pair, std::uint64_t position) const;

  WakeList sleepers_;
  Counters* counters_;
  std::byte* rings_;
  std::size_t capacity_;
  int rank_;
  std::vector<Cursors> cursors_;
};

}  // namespace closeranks::internal
