#pragma once

#include <string>
#include <vector>

#include "base/waiter.hpp"

namespace closeranks::internal {

/// The all-gather through which the ranks of a new communicator learn each other's addresses. It
/// has two rounds: one for the PeerInfos, and one for the NetAddresses.
class AddressExchange {
 public:
  virtual ~AddressExchange() = default;

  /// The next round: every rank's bytes, in rank order. `mine` is not empty.
  virtual std::vector<std::string> all_gather(const std::string& mine, const Waiter& waiter) = 0;
  /// In place of the second round, when no rank needs the network.
  virtual void skip_round() {}

  /// Tells the ranks that are not connected yet why this one gives up. `cause` completes
  /// "rank N ...".
  virtual void report_failure(const std::string& cause) = 0;
  /// Throws what another rank has reported, if that can be learned outside a round.
  virtual void throw_if_peer_failed() {}
  /// The same for a loop that waits: it looks only now and then.
  virtual void watch_peers() {}
};

}  // namespace closeranks::internal
