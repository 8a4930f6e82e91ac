#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/net/connector.hpp"
#include "transport/net/dial.hpp"
#include "transport/net/link.hpp"

namespace closeranks::internal {

/// What is the same for all the links of a process.
struct LinkSettings {
  std::uint64_t self;
  Clock::duration heartbeat_limit;
  bool encrypt;
};

/// Keeps one link connected: it does on sockets what the Connector decides. Only the network's
/// thread uses it. Destroying it tells the peer that this process has ended.
class Connections {
 public:
  /// All links share `first_choice_works`: whether any has opened at its likeliest address.
  Connections(std::shared_ptr<Link> link, const LinkServices& services, LinkSettings settings,
              bool& first_choice_works);

  /// The peer may connect before its route is known here.
  void set_route(const Route& route);
  void add_interests(std::vector<pollfd>& interests) const;
  /// For a peer that has proved who it is.
  void accept_or_decline(PendingConnection& incoming, TimePoint now);
  /// After an EPOLLRDHUP event, which only the liveness connection asks for.
  void check_liveness();

  /// `ready` is as for Dial::advance(). Returns the latest time for the next call, apart from the
  /// network's tick. Once the link has ended, the Mailbox is told and finished() is true.
  TimePoint advance(const std::vector<int>& ready, TimePoint now);
  bool finished() const { return finished_; }

 private:
  void take(PendingConnection& connection, bool dialled_here, TimePoint now);
  void take_liveness(Fd socket);
  void take_data(Fd socket, const Handshake& handshake, bool dialled_here);
  void drop_liveness();
  Route route_to_dial() const;
  bool prefers_first_address() const;
  void note_address();
  void report_dial(TimePoint now);
  void finish();

  const std::shared_ptr<Link> link_;
  const LinkServices& services_;
  const LinkSettings settings_;
  bool& first_choice_works_;
  Connector connector_;
  std::optional<Route> route_;
  std::optional<IpAddress> address_;  ///< Of the latest connection.
  Fd liveness_;
  std::optional<Dial> dial_;
  TimePoint next_report_;
  TimePoint next_request_;
  bool finished_ = false;
};

}  // namespace closeranks::internal
