#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/time.hpp"

namespace closeranks::internal {

/// A link has one connection for each. Nothing is ever sent on the first, so the kernel closes it
/// with a FIN when its process dies; a connection with unread bytes would get a reset.
enum class Purpose : std::uint8_t { liveness, data };

/// Of a link's data connection.
enum class ConnectionState : std::uint8_t { down, overdue, up };

/// Decides, for one remote process, what to dial, which connections to take, and when the process
/// is dead or out of reach. It has no socket or clock, so that it can be simulated.
///
/// A reset or a refusal proves nothing, since a firewall can send both. A process is dead once its
/// liveness connection has been closed by a FIN and its listener has then turned a dial away.
class Connector {
 public:
  /// `limit` is the heartbeat limit. The two ends must differ in `has_lower_id`.
  Connector(Clock::duration limit, bool has_lower_id)
      : limit_(limit), has_lower_id_(has_lower_id) {}

  /// The number for a connection that this end dials. Of two connections the higher number stands.
  std::uint64_t propose(Purpose purpose);
  /// Whether to take a connection that the peer has dialled.
  bool admits(Purpose purpose, std::uint64_t number) const;
  /// The highest number that this end has used or heard of.
  std::uint64_t highest(Purpose purpose) const { return highest_[index(purpose)]; }
  void hear_of(Purpose purpose, std::uint64_t number);
  /// This end has taken a connection.
  void connected(Purpose purpose, bool dialled_here, TimePoint now);
  /// A link that has never opened is dialled for so long, if that exceeds the limit.
  void allow_for_opening(Clock::duration time) { time_to_open_ = time; }
  /// The link will have no other data connection.
  void forbid_resuming() { resumable_ = false; }

  void liveness_ended(bool by_fin);
  /// A dial was refused or reset at the process's address, or met another process there.
  void turned_away();
  /// The process has said that its end of the link is over.
  void link_ended_there() { ended_there_ = true; }

  enum class End : std::uint8_t { none, died, unreachable };
  struct Plan {
    End end = End::none;
    std::optional<Purpose> dial;
    Clock::duration interval{};  ///< Between fresh attempts.
  };
  /// Call it after each event, and every interval() while a connection is not up. The link is kept
  /// beyond the limit while the dial is `held_up` by a process, and not by the network.
  Plan advance(TimePoint now, ConnectionState data, bool held_up);
  Clock::duration interval() const;

 private:
  Clock::duration limit() const;
  static std::size_t index(Purpose purpose) { return static_cast<std::size_t>(purpose); }

  const Clock::duration limit_;
  const bool has_lower_id_;
  /// A short heartbeat limit must not keep a link from finding its address.
  Clock::duration time_to_open_ = std::chrono::seconds(2);
  std::array<std::uint64_t, 2> highest_{};  ///< By Purpose.
  bool has_liveness_ = false;
  bool has_opened_ = false;
  bool resumable_ = true;
  bool saw_fin_ = false;
  bool dead_ = false;
  bool ended_there_ = false;
  ConnectionState data_ = ConnectionState::down;
  TimePoint last_advance_ = kNever;
  Clock::duration waited_{};    ///< With `data_` as it is.
  TimePoint on_trial_until_;    ///< A new data connection has so long to answer the overdue ping.
  TimePoint peers_turn_until_;  ///< Whoever dials the liveness connection dials the other next.
};

}  // namespace closeranks::internal
