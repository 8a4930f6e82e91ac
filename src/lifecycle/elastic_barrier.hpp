#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "closeranks/communicator.hpp"
#include "control/group.hpp"

namespace closeranks::internal {

/// A hidden communicator for each elastic table that has been used on a parent. Its name follows
/// from the table, so its ranks need neither the others nor a parent that works.
class BarrierSubgroups {
 public:
  explicit BarrierSubgroups(CommunicatorImpl& parent) : parent_(parent) {}

  /// As Communicator::elastic_barrier.
  Work barrier(std::span<const std::int32_t> entries, std::optional<Seconds> timeout, Mode mode);
  void close(bool failing);

 private:
  struct Subgroup {
    std::mutex forming;
    std::exception_ptr error;                ///< Why it could not be formed.
    std::shared_ptr<CommunicatorImpl> impl;  ///< Written under both locks.
  };

  std::shared_ptr<CommunicatorImpl> find_or_form(const Group& group, Seconds timeout);
  void oob_barrier(const Group& group, const Waiter& waiter) const;

  CommunicatorImpl& parent_;
  std::mutex mutex_;
  std::map<GroupId, Subgroup> subgroups_;
  std::vector<std::int32_t> latest_entries_;  ///< A program mostly keeps to one table.
  std::shared_ptr<CommunicatorImpl> latest_;
};

}  // namespace closeranks::internal
