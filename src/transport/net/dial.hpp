#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "base/socket/tcp.hpp"
#include "transport/net/pending_connection.hpp"

namespace closeranks::internal {

/// When a link is first dialled.
enum class Opening : std::uint8_t {
  at_once,    ///< As its communicator forms.
  on_demand,  ///< Perhaps in the middle of the job.
  to_probe,   ///< For a join request, whose sender may become reachable only later.
};

/// How to reach a remote process.
struct Route {
  std::uint64_t process;
  Digest key;
  Fabric fabric;
  std::uint16_t port;
  std::vector<IpAddress> addresses;  ///< Likeliest first.
  Opening opening = Opening::at_once;
};

/// Tries to make one connection, for as long as it lives. The likeliest address has a head start,
/// and the others join the race in batches that double. Each address gets a fresh socket at every
/// interval, because TCP's own retransmissions soon lie seconds apart.
class Dial {
 public:
  /// No other address is tried before `others_from`, whatever becomes of the likeliest.
  Dial(Route route, std::uint64_t self, Purpose purpose, TimePoint others_from);

  Purpose purpose() const { return purpose_; }
  void add_interests(std::vector<pollfd>& interests) const;

  struct Won {
    PendingConnection connection;
    IpAddress address;
  };
  /// Tells `connector` what the peer and its host answer. Returns the connection, once the peer has
  /// taken it. `ready` has the descriptors for which poll() has reported an event.
  std::optional<Won> advance(const std::vector<int>& ready, Connector& connector, TimePoint now);
  /// Returns when the next is due.
  TimePoint start_attempts(Clock::duration interval, TimePoint now);

  /// Whether it waits for the peer's process, or for a descriptor, and not for the network.
  bool held_up() const;
  /// Whether each address that may be tried has failed, or has not answered within an interval.
  bool stuck() const;
  /// What has become of each address.
  std::string account() const;

 private:
  struct Target {
    IpAddress address;
    std::string outcome = "not tried yet";
    std::list<PendingConnection> attempts;  ///< Oldest first.
    TimePoint started_at = kNever;          ///< Of the latest attempt.
    TimePoint retry_at = kNever;            ///< After a failure, which may be brief.
    int failures = 0;
    bool had_its_turn = false;
  };

  void start(Target& target, TimePoint now);
  void fail(Target& target, int error, std::string outcome, TimePoint now);
  void commit_to(const PendingConnection& chosen, TimePoint now);

  Route route_;
  std::uint64_t self_;
  Purpose purpose_;
  std::vector<Target> targets_;
  std::size_t racing_ = 0;  ///< So many of the first targets have joined the race.
  TimePoint next_batch_{};
  TimePoint others_from_;
  bool short_of_descriptors_ = false;
  bool turned_away_ = false;
};

}  // namespace closeranks::internal
