#include "transport/net/liveness_probe.hpp"

#include <algorithm>
#include <cerrno>

#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kBetweenAttempts{10};

}  // namespace

// A dying process closes its sockets one by one, so its listener may still take a connection. That
// is then reset, and the next is refused.
std::optional<LivenessProbe::Finding> LivenessProbe::advance(const std::vector<pollfd>& polled,
                                                             TimePoint now) {
  const auto entry = std::ranges::find(polled, socket_.get(), &pollfd::fd);
  if (socket_ && entry != polled.end() && entry->revents != 0) {
    const int error = connection_error(socket_);
    if (!connected_ && error == ECONNREFUSED) return Finding::dead;
    const bool was_connected = std::exchange(connected_, !connected_ && error == 0);
    if (!connected_) socket_.reset();
    if (!was_connected && error != ECONNRESET) next_attempt_ = now + kBetweenAttempts;
  }
  if (deadline_.passed()) return Finding::unproven;
  if (socket_ || now < next_attempt_) return std::nullopt;
  try {
    socket_ = start_connecting(address_, port_);
    if (!socket_ && errno == ECONNREFUSED) return Finding::dead;
  } catch (const Error&) {
    // Descriptors are short. The next attempt may get one.
  }
  return std::nullopt;
}

}  // namespace closeranks::internal
