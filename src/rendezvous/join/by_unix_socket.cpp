// Join requests within a host. A join request is a connection that waits in the listener's queue:
// so a newcomer has one there at most, it is void once the newcomer has gone, and both ends check
// the user.
#include <poll.h>
#include <sys/socket.h>

#include <span>

#include "base/socket/unix.hpp"
#include "base/text.hpp"
#include "rendezvous/join/join_transport.hpp"
#include "rendezvous/join/signing.hpp"
#include "rendezvous/store/store_session.hpp"

namespace closeranks::internal {
namespace {

// An evicted rank keeps its join listener while it lives, frozen perhaps, so its successor needs
// another.
constexpr std::size_t kListenersPerHost = 16;

std::vector<std::string> listener_names(const JobAddress& job) {
  std::vector<std::string> names(kListenersPerHost);
  for (std::size_t listener = 0; listener < names.size(); ++listener) {
    names[listener] = "closeranks-join-" + public_name(concat(job.key, "/join/", listener));
  }
  return names;
}

bool other_end_left(const Fd& socket) {
  pollfd watched{socket.get(), 0, 0};
  return poll(&watched, 1, 0) == 1;
}

class UnixJoinClient final : public JoinClient {
 public:
  explicit UnixJoinClient(const JobAddress& job)
      : names_(listener_names(job)), queued_(names_.size()) {}

  void send_request(const std::string& signed_bytes) override {
    for (std::size_t listener = 0; listener < names_.size(); ++listener) {
      Fd& queued = queued_[listener];
      if (queued && !other_end_left(queued)) continue;
      queued = dial(names_[listener], SOCK_SEQPACKET).socket;
      if (queued && !send_packet(queued, std::as_bytes(std::span(signed_bytes)))) queued.reset();
    }
  }

 private:
  std::vector<std::string> names_;
  std::vector<Fd> queued_;
};

class UnixJoinServer final : public JoinServer {
 public:
  explicit UnixJoinServer(const JobAddress& job) : names_(listener_names(job)) {}

  void collect(std::vector<std::string>& signed_bytes) override {
    for (auto name = names_.begin(); !listener_ && name != names_.end(); ++name) {
      listener_ = listen_on(*name, SOCK_SEQPACKET);
    }
    for (std::size_t taken = 0; listener_ && taken < kMostRequestsAtOnce; ++taken) {
      const Fd caller = accept_from(listener_);
      if (!caller) return;
      std::string bytes(kLongestSigned + 1, '\0');
      const ssize_t length = recv(caller.get(), bytes.data(), bytes.size(), 0);
      if (length <= 0 || other_end_left(caller)) continue;
      signed_bytes.push_back(bytes.substr(0, static_cast<std::size_t>(length)));
    }
  }

 private:
  std::vector<std::string> names_;
  Fd listener_;
};

}  // namespace

std::unique_ptr<JoinClient> unix_join_client(const JobAddress& job) {
  return std::make_unique<UnixJoinClient>(job);
}

std::unique_ptr<JoinServer> unix_join_server(const JobAddress& job) {
  return std::make_unique<UnixJoinServer>(job);
}

}  // namespace closeranks::internal
