#include "rendezvous/store/store_socket.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <map>
#include <system_error>
#include <vector>

#include "base/descriptor_limit.hpp"
#include "base/socket/tcp.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

using Span = std::chrono::duration<double>;

// An address that swallows packets must leave time for the others.
constexpr Span kTimeToConnect{3};
constexpr Span kTimeForHandshake{10};
// The last attempt is the one that the error reports, so it must have a chance.
constexpr Span kLeastTime{0.1};
constexpr std::chrono::seconds kLookUpInterval{2};
// Every rank may be looking for the store on every host.
constexpr std::chrono::milliseconds kPauseForEachOtherHost{20};
constexpr std::size_t kMostFailuresListed = 16;

Waiter at_most(Span limit, Deadline deadline) {
  return Waiter(std::clamp<Span>(deadline.when() - Clock::now(), kLeastTime, limit));
}

/// Empty if it fails, with the reason in `failure`.
Fd attempt(const IpAddress& address, std::uint16_t port, Deadline deadline,
           const StoreHandshake& handshake, std::string& failure) {
  Fd socket = start_connecting(address, port);
  int error = errno;
  if (socket) {
    const bool ended = at_most(kTimeToConnect, deadline).await(socket.get(), POLLOUT);
    error = ended ? connection_error(socket) : ETIMEDOUT;
  }
  // While nobody listens, the kernel may give a socket the very port that it dials. A reset frees
  // the port at once.
  if (error == 0 && port_of(socket) == port) {
    close_by_reset(socket, true);
    error = ECONNREFUSED;
  }
  if (error == 0 && handshake(socket, at_most(kTimeForHandshake, deadline))) {
    probe_while_idle(socket);
    return socket;
  }
  failure =
      error == 0 ? "it did not answer as the store would" : std::generic_category().message(error);
  return {};
}

[[noreturn]] void throw_unreached(const RendezvousAddress& place, Span timeout,
                                  const std::map<std::string, std::string>& failures) {
  std::vector<std::string> tried;
  tried.reserve(failures.size());
  for (const auto& [address, why] : failures) {
    if (tried.size() < kMostFailuresListed) tried.push_back(concat(address, " (", why, ")"));
  }
  throw Timeout(
      concat("init timed out after ", timeout.count(), " s waiting for rank 0 at ", place.host,
             place.other_hosts.empty() ? "" : " or on another host of the step", ": ",
             tried.empty() ? "the name did not resolve" : "tried " + join(tried),
             "; MASTER_ADDR and MASTER_PORT, or CLOSERANKS_STORE, give its address"),
      {0});
}

}  // namespace

std::optional<std::string> receive_some(const Fd& socket) {
  std::array<char, 8192> bytes{};
  const ssize_t length = recv(socket.get(), bytes.data(), bytes.size(), 0);
  if (length > 0) return std::string(bytes.data(), static_cast<std::size_t>(length));
  if (length == 0) errno = 0;
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) return "";
  return std::nullopt;
}

bool send_all(const Fd& socket, std::string_view bytes, const Waiter& waiter) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(sent));
    } else if (errno != EAGAIN || !waiter.await(socket.get(), POLLOUT)) {
      return false;
    }
  }
  return true;
}

Fd connect_to_store(const RendezvousAddress& place, Span timeout, const StoreHandshake& handshake) {
  const Waiter waiter(timeout, watch_descriptors());
  std::map<std::string, std::string> failures;
  std::vector<std::string> hosts = place.other_hosts;
  hosts.insert(hosts.begin(), place.host);
  std::vector<std::vector<IpAddress>> addresses(hosts.size());
  TimePoint next_look_up;
  TimePoint next_round;
  do {
    if (Clock::now() < next_round) continue;
    // A scheduler may publish the name only once rank 0's host is up.
    const bool look_up = Clock::now() >= next_look_up;
    for (std::size_t index = 0; index < hosts.size(); ++index) {
      if (index > 0 && waiter.deadline().passed()) break;
      if (look_up && (hosts.size() == 1 || addresses[index].empty())) {
        if (auto found = resolve(hosts[index], waiter); !found.empty()) addresses[index] = found;
        next_look_up = Clock::now() + kLookUpInterval;
      }
      for (const IpAddress& address : addresses[index]) {
        std::string& failure = failures[address.text(place.port)];
        if (Fd socket = attempt(address, place.port, waiter.deadline(), handshake, failure))
          return socket;
      }
    }
    next_round = Clock::now() + std::ssize(place.other_hosts) * kPauseForEachOtherHost;
  } while (waiter.pause());
  throw_unreached(place, timeout, failures);
}

}  // namespace closeranks::internal
