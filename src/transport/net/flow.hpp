#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <utility>

#include "base/region.hpp"
#include "base/serialize.hpp"
#include "transport/doorbell.hpp"
#include "transport/net/frame.hpp"

namespace closeranks::internal {

/// What is under way on one channel of a link. The counts are bytes since the channel began.
struct Flow {
  struct Message {
    FrameHeader::Kind kind;
    Bytes body;
  };

  Flow(GroupId group, TrafficClass traffic_class) : group(group), traffic_class(traffic_class) {}

  /// Adds `region` to what is expected, and fills it with what came early.
  void expect(const Region& region);
  /// Takes bulk bytes that have arrived.
  void accept(ByteSpan bytes);
  /// The memory that the next bulk bytes are for, if it is known and contiguous.
  std::span<std::byte> next_room() const;
  /// Counts bytes that were put straight into next_room().
  void filled(std::size_t bytes);

  /// Lets go of all regions, and discards what has arrived or will.
  void abandon();
  /// Anything has moved.
  void note_event() {
    ++events;
    if (armed != nullptr) std::exchange(armed, nullptr)->ring(kProgressThread, group);
  }

  bool owes_grant() const { return granted < expected; }
  bool can_send_bulk() const { return !sending.empty() && framed < allowed; }

  const GroupId group;
  const TrafficClass traffic_class;
  bool abandoned = false;
  std::uint64_t events = 0;
  Doorbell* armed = nullptr;  ///< Set while the progress thread waits for the next event.

  std::list<Message> outbox;
  std::list<Region> sending;  ///< What is not yet in a frame.
  std::uint64_t queued = 0;
  std::uint64_t framed = 0;
  std::uint64_t sent =
      0;                ///< Up to here the bytes are acknowledged or copied, and the memory free.
  int lent_frames = 0;  ///< Frames that point into that memory.
  std::uint64_t allowed = kBulkWindow;
  std::uint64_t link_position = 0;  ///< Where in the link's bytes its last body ends.
  bool in_line = false;

  std::list<Bytes> inbox;
  std::list<Region> receiving;  ///< What is not yet filled.
  Bytes early;
  std::uint64_t expected = 0;
  std::uint64_t received = 0;
  std::uint64_t granted = kBulkWindow;
};

using Flows = std::map<std::pair<GroupId, TrafficClass>, std::shared_ptr<Flow>>;

}  // namespace closeranks::internal
