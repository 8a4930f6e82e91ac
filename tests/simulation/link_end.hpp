#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "network.hpp"
#include "transport/net/link.hpp"

namespace closeranks::internal::simulation {

/// One process's end of a link: the production Link and Connector, on the simulated Network. It
/// takes the place of Connections and Dial, which work on sockets.
class LinkEnd {
 public:
  LinkEnd(Stage& stage, Network& network, const LinkServices& services, int self, int peer);

  /// For the links that exist when a run begins.
  static void connect_at_once(LinkEnd& one, LinkEnd& other);

  Link& link() { return link_; }
  const Link& link() const { return link_; }
  void send(Bytes message, Time departure);
  void note_overdue() {
    link_.note_overdue();
    at_rest_ = false;
  }
  void take(const Packet& packet, TimePoint clock);
  /// Reads what has come, and dials. True if bytes have arrived.
  bool advance(TimePoint clock);
  /// Whether advance() has nothing to do until the next packet.
  bool at_rest() const { return at_rest_; }

  /// As `ss -K` does. The peer hears of it only if `announced`, or when it next sends.
  void reset(Purpose purpose, bool announced);
  /// As a proxy does to an idle connection.
  void close_liveness();
  void give_up();
  void die(bool loses_messages, bool host_too);

 private:
  using Kind = Packet::Kind;
  class DataStream;

  struct Attempt {
    std::uint64_t connection;
    bool connected;
  };

  void post(Kind kind, std::uint64_t connection, Purpose purpose = {}, std::uint64_t number = 0);
  void take_answer(const Packet& packet, TimePoint clock);
  void accept_or_decline(const Packet& packet, TimePoint clock);
  void adopt(Purpose purpose, std::uint64_t connection, bool dialled_here, TimePoint clock);
  void dial(const Connector::Plan& plan, TimePoint clock);
  void drop_attempts(std::uint64_t but = 0);
  void drop_liveness();

  Stage& stage_;
  Network& network_;
  const LinkServices& services_;
  const int self_;
  const int peer_;
  Connector connector_;
  bool at_rest_ = true;
  bool finished_ = false;
  Time departure_ = 0;

  std::uint64_t liveness_ = 0;  ///< These two are connections, or zero.
  std::uint64_t data_ = 0;
  Bytes unread_;
  bool data_ended_ = false;

  std::optional<Purpose> dialling_;
  std::vector<Attempt> attempts_;
  TimePoint next_attempt_;
  Link link_;
};

}  // namespace closeranks::internal::simulation
