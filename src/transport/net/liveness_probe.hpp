#pragma once

#include <poll.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "base/deadline.hpp"
#include "base/socket/tcp.hpp"

namespace closeranks::internal {

/// Finds out whether a process whose link has ended is dead. A rank keeps its listener until it
/// leaves the job, so only a refusal there proves a death.
class LivenessProbe {
 public:
  LivenessProbe(std::uint64_t process, IpAddress address, std::uint16_t port, TimePoint now)
      : process_(process), address_(address), port_(port), next_attempt_(now) {}

  std::uint64_t process() const { return process_; }
  pollfd interest() const {
    return {socket_.get(), static_cast<short>(connected_ ? POLLIN : POLLOUT), 0};
  }

  enum class Finding { dead, unproven };
  /// `polled` has the entry that interest() gave, among others.
  std::optional<Finding> advance(const std::vector<pollfd>& polled, TimePoint now);

 private:
  std::uint64_t process_;
  IpAddress address_;
  std::uint16_t port_;
  Deadline deadline_{std::chrono::seconds(3)};
  TimePoint next_attempt_;
  Fd socket_;
  bool connected_ = false;
};

}  // namespace closeranks::internal
