#pragma once

#include <array>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/handles.hpp"
#include "base/tuning.hpp"
#include "transport/shm/control_block.hpp"
#include "transport/shm/rings.hpp"
#include "transport/shm/slots.hpp"

namespace closeranks::internal {

/// The memory that a communicator's ranks on one host share for one epoch.
class Segment {
  struct alignas(kCacheLine) Line {
    std::array<std::byte, kCacheLine> bytes;
  };

  const std::vector<std::shared_ptr<Peer>> peers_;
  Mapping mapping_;
  std::vector<Line> stand_in_;

 public:
  /// The rank that makes it chooses the `piece`, and the others go by the size that they find.
  static std::size_t bytes(std::size_t ranks, std::size_t piece = tuning::piece_for(0)) {
    return ShmControlBlock::bytes(ranks) + Rings::bytes(ranks) + Slots::bytes(ranks, piece);
  }

  /// An empty `mapping` is for a communicator that is broken from the start. That gets a private
  /// stand-in with no room for data, which needs no descriptor and fits in the memory reserve.
  Segment(Mapping mapping, GroupId group, int rank, std::vector<std::shared_ptr<Peer>> peers)
      : peers_(std::move(peers)),
        mapping_(std::move(mapping)),
        stand_in_(shared()
                      ? 0
                      : (control_block_bytes() + Slots::bytes(peers_.size(), 0) + rings_bytes()) /
                            kCacheLine),
        control_block(memory().data(), rank, {group, peers_}),
        slots({memory().data() + control_block_bytes(), start_of_rings()}, rank, {group, peers_}),
        rings(start_of_rings(), rank, {group, peers_}) {}

  /// Frees this rank's hold on the memory. Only a copy of the control block can be read afterwards.
  void detach() {
    if (shared()) control_block.detach(mapping_);
  }

  ShmControlBlock control_block;
  Slots slots;
  Rings rings;

 private:
  bool shared() const { return mapping_.data() != nullptr; }
  std::span<std::byte> memory() {
    return shared() ? std::span(mapping_.data(), mapping_.size())
                    : std::as_writable_bytes(std::span(stand_in_));
  }
  std::size_t control_block_bytes() const { return ShmControlBlock::bytes(peers_.size()); }
  std::size_t rings_bytes() const {
    return shared() ? Rings::bytes(peers_.size()) : Rings::header_bytes(peers_.size());
  }
  std::byte* start_of_rings() { return memory().last(rings_bytes()).data(); }
};

}  // namespace closeranks::internal
