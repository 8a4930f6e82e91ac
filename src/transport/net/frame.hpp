#pragma once

#include <cstddef>
#include <cstdint>

#include "transport/group_id.hpp"

namespace closeranks::internal {

/// A communicator has one channel of each of these to each remote rank.
enum class TrafficClass : std::uint16_t { collectives, transfers, control };

struct FrameHeader {
  enum class Kind : std::uint16_t {
    message,  ///< Delivered whole.
    bulk,     ///< The next bytes of whatever the receiver expects. It may be empty.
    control,  ///< For the communicator as a whole, whatever its calls are doing.
  };

  Kind kind;
  TrafficClass traffic_class;
  std::uint32_t length;
  GroupId group;
  /// How many bulk bytes, since the channel began, the receiver of this frame may have sent.
  std::uint64_t grant;
  /// How many of the link's bytes the sender of this frame has read.
  std::uint64_t receipt;
};

inline constexpr std::size_t kLongestMessage = 32 << 20;
inline constexpr std::size_t kLongestBulkFrame = 1 << 20;
/// How far a sender may run ahead of what the receiver expects. A link never stops reading, so that
/// no call can block another, and this bounds what it has to buffer.
inline constexpr std::size_t kBulkWindow = 512 << 10;

}  // namespace closeranks::internal
