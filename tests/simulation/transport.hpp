#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "link_end.hpp"
#include "membership/failure_detector.hpp"

namespace closeranks::internal::simulation {

/// One process's way to all others: directly on its host, and else by links. It checks that each
/// sender's messages arrive once, whole and in order.
class Transport {
 public:
  Transport(Stage& stage, Network& network, int self);

  /// Null for a process on this host.
  LinkEnd* end_to(int peer) const { return ends_[peer].get(); }
  void send(int receiver, ByteSpan message, Time departure);
  void note_overdue(int peer);
  /// Takes in the packets that have arrived, and tells `detector` who has been heard from.
  std::vector<Mailbox::Item> receive(FailureDetector& detector, TimePoint clock);
  void die(bool loses_messages, bool host_too);

 private:
  Stage& stage_;
  Network& network_;
  const int self_;
  Doorbell doorbell_;
  Mailbox mailbox_;
  Groups groups_;
  LinkServices services_{doorbell_, mailbox_, groups_, -1, [](std::uint64_t /*process*/) {}};
  std::vector<std::unique_ptr<LinkEnd>> ends_;  ///< These three are by process.
  std::vector<std::uint32_t> sent_;
  std::vector<std::uint32_t> received_;
};

}  // namespace closeranks::internal::simulation
