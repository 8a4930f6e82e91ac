#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "base/handles.hpp"
#include "base/tuning.hpp"
#include "transport/notices.hpp"
#include "transport/rings.hpp"
#include "transport/slots.hpp"

namespace closeranks::internal {

/// The memory that a communicator's ranks on one host share for one epoch.
struct Segment {
  /// The rank that makes it chooses the `piece`, and the others go by the size that they find.
  static std::size_t bytes(std::size_t ranks, std::size_t piece = tuning::piece_for(0)) {
    return Notices::bytes(ranks) + Rings::bytes(ranks) + Slots::bytes(ranks, piece);
  }

  Segment(const Fd& file, GroupId group, int rank, std::vector<std::shared_ptr<Peer>> links)
      : peers(std::move(links)),
        mapping(file, bytes(peers.size())),
        notices(mapping.data(), rank, {group, peers}),
        slots({mapping.data() + Notices::bytes(peers.size()), start_of_rings()}, rank,
              {group, peers}),
        rings(start_of_rings(), rank, {group, peers}) {}

  /// Frees this rank's hold on the memory. Only the notices, as they stand, can be read afterwards.
  void detach() { notices.detach(mapping); }

  const std::vector<std::shared_ptr<Peer>> peers;
  Mapping mapping;
  Notices notices;
  Slots slots;
  Rings rings;

 private:
  std::byte* start_of_rings() const {
    return mapping.data() + mapping.size() - Rings::bytes(peers.size());
  }
};

}  // namespace closeranks::internal
