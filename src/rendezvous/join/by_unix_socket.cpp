// Knocks within a host. A knock is a connection that waits in the listener's queue: so a newcomer
// has one there at most, it is void once the newcomer has gone, and both ends check the user.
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

// An evicted rank keeps its door while it lives, frozen perhaps, so its successor needs another.
constexpr std::size_t kDoorsPerHost = 16;

std::vector<std::string> door_names(const JobAddress& job) {
  std::vector<std::string> names(kDoorsPerHost);
  for (std::size_t door = 0; door < names.size(); ++door) {
    names[door] = "closeranks-door-" + public_name(concat(job.key, "/door/", door));
  }
  return names;
}

bool other_end_left(const Fd& socket) {
  pollfd watched{socket.get(), 0, 0};
  return poll(&watched, 1, 0) == 1;
}

class HostKnocker final : public Knocker {
 public:
  explicit HostKnocker(const JobAddress& job) : names_(door_names(job)), queued_(names_.size()) {}

  void knock(const std::string& sealed) override {
    for (std::size_t door = 0; door < names_.size(); ++door) {
      Fd& queued = queued_[door];
      if (queued && !other_end_left(queued)) continue;
      queued = dial(names_[door], SOCK_SEQPACKET).socket;
      if (queued && !send_packet(queued, std::as_bytes(std::span(sealed)))) queued.reset();
    }
  }

 private:
  std::vector<std::string> names_;
  std::vector<Fd> queued_;
};

class HostPorter final : public Porter {
 public:
  explicit HostPorter(const JobAddress& job) : names_(door_names(job)) {}

  void collect(std::vector<std::string>& sealed) override {
    for (auto name = names_.begin(); !listener_ && name != names_.end(); ++name) {
      listener_ = listen_on(*name, SOCK_SEQPACKET);
    }
    for (std::size_t taken = 0; listener_ && taken < kMostKnocksAtOnce; ++taken) {
      const Fd caller = accept_from(listener_);
      if (!caller) return;
      std::string bytes(kLongestSealed + 1, '\0');
      const ssize_t length = recv(caller.get(), bytes.data(), bytes.size(), 0);
      if (length <= 0 || other_end_left(caller)) continue;
      sealed.push_back(bytes.substr(0, static_cast<std::size_t>(length)));
    }
  }

 private:
  std::vector<std::string> names_;
  Fd listener_;
};

}  // namespace

std::unique_ptr<Knocker> host_knocker(const JobAddress& job) {
  return std::make_unique<HostKnocker>(job);
}

std::unique_ptr<Porter> host_porter(const JobAddress& job) {
  return std::make_unique<HostPorter>(job);
}

}  // namespace closeranks::internal
