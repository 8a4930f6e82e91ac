#pragma once

#include <cstdint>
#include <utility>

namespace closeranks::internal {

/// Raised whenever what ranks say to each other, or the layout of their shared memory, changes.
inline constexpr std::uint64_t kProtocolVersion = 5;

/// One membership of one communicator.
struct GroupId {
  std::uint64_t communicator;
  std::uint64_t epoch;

  GroupId next() const { return {communicator, epoch + 1}; }
  bool operator==(const GroupId&) const = default;
  bool operator<(const GroupId& other) const {
    return std::pair(communicator, epoch) < std::pair(other.communicator, other.epoch);
  }
};

}  // namespace closeranks::internal
