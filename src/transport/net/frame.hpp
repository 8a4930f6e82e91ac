#pragma once

#include <cstddef>
#include <cstdint>

#include "closeranks/errors.hpp"
#include "transport/group_id.hpp"

// Each connection of a link starts, in both directions, with a count of the link's bytes that its
// sender has read so far. The frames go on from that offset, which may be in the middle of one.
namespace closeranks::internal {

/// The peer has sent a frame that breaks the protocol.
class ProtocolError : public Error {
 public:
  using Error::Error;
};

/// A communicator has one channel of each of these to each remote rank.
enum class TrafficClass : std::uint16_t { collectives, transfers, control };

inline constexpr std::size_t kLongestMessage = 32 << 20;
inline constexpr std::size_t kLongestBulkFrame = 1 << 20;
/// Up to here, a copy of a bulk frame costs less than waiting for its receipt would.
inline constexpr std::size_t kLongestCopiedFrame = 64 << 10;
/// How far a sender may run ahead of what the receiver expects. A link never stops reading, so that
/// no call can block another, and this bounds what it has to buffer.
inline constexpr std::size_t kBulkWindow = 512 << 10;
/// Beyond this many bytes without a receipt, a link starts only control frames and receipts.
inline constexpr std::size_t kMostUnacknowledged = 8 << 20;

struct FrameHeader {
  enum class Kind : std::uint16_t {
    message,  ///< Delivered whole.
    bulk,     ///< The next bytes of whatever the receiver expects. It may be empty.
    control,  ///< For the communicator as a whole, whatever its calls are doing.
    receipt,  ///< Empty, and for no channel.
  };

  /// Whether the body stays in the memory of the sender's call, which thus waits for the receipt.
  bool zero_copy() const { return kind == Kind::bulk && length > kLongestCopiedFrame; }

  Kind kind;
  TrafficClass traffic_class;
  std::uint32_t length;
  GroupId group;
  /// How many bulk bytes, since the channel began, the receiver of this frame may have sent.
  std::uint64_t grant;
  /// How many of the link's bytes the sender of this frame has read.
  std::uint64_t receipt;
};

/// How many of a link's bytes have been read, and how soon the peer needs to hear that. Every frame
/// tells the peer, so a receipt needs a frame of its own only when there is no other.
struct Receipt {
  enum class Due : std::uint8_t {
    never,
    at_next_tick,   ///< As a sign of life.
    at_next_write,  ///< The peer holds enough copies.
    now,            ///< A call of the peer waits for it.
  };

  std::uint64_t take() {
    due = Due::never;
    copies = 0;
    return bytes;
  }

  std::uint64_t bytes = 0;
  std::uint64_t copies =
      0;  ///< Of the bytes since the last take(), those that the peer has copied.
  Due due = Due::never;
};

}  // namespace closeranks::internal
