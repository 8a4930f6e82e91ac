#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "base/socket/tcp.hpp"
#include "transport/net/pending_connection.hpp"

namespace closeranks::internal {

/// How to reach a remote process.
struct Route {
  std::uint64_t process;
  Digest key;
  Fabric fabric;
  std::uint16_t port;
  std::vector<IpAddress> addresses;  ///< Likeliest first.
};

/// Tries a route's addresses in turn. One that is slow to answer stays in the race.
class Dial {
 public:
  Dial(Route route, std::uint64_t self);

  const Route& route() const { return route_; }
  void add_interests(std::vector<pollfd>& interests) const;
  /// `polled` has the entries that add_interests() gave, among others.
  void advance(const std::vector<pollfd>& polled, TimePoint now);

  /// The socket, once the peer has taken it.
  Fd take_socket() { return std::move(won_); }
  /// Whether the peer has our proof, and so may have taken the connection.
  bool committed() const { return chosen_.has_value(); }
  bool hopeless() const { return attempts_.empty() && untried_.empty(); }
  /// What has become of each address.
  std::string account() const;

 private:
  struct Attempt {
    std::size_t address;
    PendingConnection connection;
  };

  void start_next(TimePoint now);
  bool goes_on(Attempt& attempt, TimePoint now);

  Route route_;
  std::uint64_t self_;
  std::vector<std::string> outcomes_;
  std::list<std::size_t> untried_;
  std::list<Attempt> attempts_;
  std::optional<std::size_t> chosen_;
  TimePoint next_start_{};
  int retries_left_ = 3;
  Fd won_;
};

}  // namespace closeranks::internal
