#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "base/handles.hpp"
#include "transport/notices.hpp"
#include "transport/rings.hpp"
#include "transport/slots.hpp"

namespace closeranks::internal {

/// The memory that a communicator's ranks on one host share for one epoch.
struct Segment {
  static std::size_t bytes(std::size_t ranks) {
    return Notices::bytes(ranks) + Slots::bytes(ranks) + Rings::bytes(ranks);
  }

  Segment(const Fd& file, int rank, std::vector<std::shared_ptr<Peer>> links)
      : peers(std::move(links)),
        mapping(file, bytes(peers.size())),
        notices(mapping.data(), rank, peers),
        slots(mapping.data() + Notices::bytes(peers.size()), rank, peers),
        rings(mapping.data() + bytes(peers.size()) - Rings::bytes(peers.size()), rank, peers) {}

  /// Frees this rank's hold on the memory. Only the notices, as they stand, can be read afterwards.
  void detach() {
    mapping.detach([this](std::byte* copy) { notices.copy_to(copy); });
  }

  const std::vector<std::shared_ptr<Peer>> peers;
  Mapping mapping;
  Notices notices;
  Slots slots;
  Rings rings;
};

}  // namespace closeranks::internal
