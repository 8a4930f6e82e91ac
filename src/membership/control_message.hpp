#pragma once

#include <cstdint>
#include <string>

#include "base/serialize.hpp"
#include "base/time.hpp"
#include "membership/agreement_message.hpp"
#include "transport/group_id.hpp"

namespace closeranks::internal {

/// The agreements that end an epoch, in order. Only an elastic communicator has the first.
enum class Round : std::uint8_t { commit, members };

/// What one process's MembershipProtocol tells another's.
struct ControlMessage {
  enum class Kind : std::uint8_t {
    ping,
    pong,
    agreement,
    closed,      ///< The sender has closed `group`, and asks to hear when the receiver has too.
    closed_too,  ///< The same, from a sender that needs no answer.
  };

  Bytes encode() const;
  /// Throws closeranks::Error for malformed bytes.
  static ControlMessage decode(ByteSpan bytes);
  /// Whether the body is valid for `size` participants.
  bool fits(int size) const;

  Kind kind;
  TimePoint asked;          ///< When the ping left, by its sender's clock.
  Clock::duration lease{};  ///< In a pong.
  GroupId group{};
  Round round{};
  AgreementMessage body{};
  std::string cause;  ///< Why the communicator broke, in whatever form its owner likes.
};

}  // namespace closeranks::internal
