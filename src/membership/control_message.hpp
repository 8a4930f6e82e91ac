#pragma once

#include <cstdint>
#include <string>

#include "base/serialize.hpp"
#include "base/time.hpp"
#include "membership/agreement_message.hpp"
#include "transport/group_id.hpp"

namespace closeranks::internal {

/// The agreements that end an epoch, in order. Only an elastic communicator has the first.
enum class Round : std::uint8_t { verdict, members };

/// What one process's Council tells another's.
struct Letter {
  enum class Kind : std::uint8_t {
    ping,
    pong,
    note,
    closed,      ///< The sender has closed `group`, and asks to hear when the receiver has too.
    closed_too,  ///< The same, from a sender that needs no answer.
  };

  Bytes encode() const;
  /// Throws closeranks::Error for malformed bytes.
  static Letter decode(ByteSpan bytes);
  /// Whether the note is one of an electorate of `size`.
  bool fits(int size) const;

  Kind kind;
  TimePoint asked;          ///< When the ping left, by its sender's clock.
  Clock::duration lease{};  ///< In a pong.
  GroupId group{};
  Round round{};
  Note note{};
  std::string cause;  ///< Why the communicator broke, in whatever form its owner likes.
};

}  // namespace closeranks::internal
