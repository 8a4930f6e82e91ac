#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "transport/net/link.hpp"

namespace closeranks::internal {

/// One communicator's use of a link. A channel carries whole messages in order and, apart from
/// those, a sequence of bulk bytes, which TCP takes from the sender's memory and puts in the
/// receiver's. Nothing blocks. A position is a count of bulk bytes since the channel began.
class Channel {
 public:
  /// The group must not have been retired.
  Channel(std::shared_ptr<Link> link, GroupId group, TrafficClass traffic_class);

  Link& link() const { return *link_; }

  void send_message(Bytes message) { post(FrameHeader::Kind::message, std::move(message)); }
  void send_control(Bytes text) { post(FrameHeader::Kind::control, std::move(text)); }
  std::optional<Bytes> take_message();

  /// Each returns the position at which the region ends. Its memory is in use until status() has
  /// reached that position.
  std::uint64_t send(const Region& region);
  std::uint64_t expect(const Region& region);

  struct Status {
    bool has_message;
    std::uint64_t sent;
    std::uint64_t received;
    bool sent_all;
    bool received_all;
  };
  Status status() const;
  /// Whether all that was sent will arrive even if this process ends now.
  bool delivered() const;
  /// Whether all is written but some has yet to leave. No doorbell rings for that.
  bool draining() const;

  /// Moves what can be moved. False if nothing on this channel has since the last call.
  bool poll();
  /// Before the caller stops polling: the peer's call may be waiting to hear what has been read.
  void send_receipt();
  /// Asks for the doorbell to be rung when something moves.
  void arm(Sleepers kind);
  /// Lets go of all regions, and discards what else arrives. The link stays usable.
  void abandon();

 private:
  void post(FrameHeader::Kind kind, Bytes body);

  std::shared_ptr<Link> link_;
  std::shared_ptr<Flow> flow_;
  std::uint64_t events_seen_ = 0;
};

}  // namespace closeranks::internal
