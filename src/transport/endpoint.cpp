#include "transport/endpoint.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

#include "base/settings.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "base/unix_socket.hpp"
#include "platform/identity.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kDoorbellBytes = 4096;
constexpr std::chrono::seconds kTimeToShowSecret{30};

// An epoll key is a descriptor, or the id of a watched process, which has this bit set.
constexpr std::uint64_t kProcessBit = std::uint64_t{1} << 63;

struct Packet {
  enum class Kind : std::uint64_t { hello, welcome, segment } kind;
  Digest proof;
  GroupId group;
};

bool send(const Fd& socket, const Packet& packet, const std::vector<int>& descriptors = {}) {
  return send_packet(socket, std::as_bytes(std::span(&packet, 1)), descriptors);
}

Received receive(const Fd& socket, Packet& packet, std::vector<Fd>& descriptors) {
  return receive_packet(socket, std::as_writable_bytes(std::span(&packet, 1)), descriptors);
}

std::string listener_name(std::uint64_t process) { return concat("closeranks/rank/", process); }

// Nobody can listen in on a Unix socket, so this proof needs no nonce.
Digest local_proof(const Digest& key) { return hmac_sha256(bytes_of(key), "local"); }

}  // namespace

Endpoint& Endpoint::get() {
  auto& endpoint = per_process<Endpoint>();
  std::call_once(endpoint.started_, [&] { endpoint.start(); });
  return endpoint;
}

Digest Endpoint::key_of(const Address& address) const {
  return hmac_sha256(job_, bytes_of(address.secret));
}

void Endpoint::start() {
  job_ = read_settings().job;
  do {
    address_ = {host_id(), random_word() | kProcessBit, {random_word(), random_word()}};
    listener_ = listen_on(listener_name(address_.process), SOCK_SEQPACKET);
  } while (!listener_);
  epoll_ = Fd(epoll_create1(EPOLL_CLOEXEC), "create an epoll set");
  doorbell_file_ = create_shared_memory("closeranks-doorbell", kDoorbellBytes);
  self_ = std::make_shared<Peer>();
  self_->doorbell_page_ = Mapping(doorbell_file_, kDoorbellBytes);
  // Without pidfds (Linux before 5.3, some sandboxes) the hang-up alone reports a death.
  self_->pidfd_ = Fd(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
  peers_[address_.process] = self_;
  watch(listener_);
  start_thread("cr-links", [this] { serve(); }).detach();
}

void Endpoint::watch(const Fd& fd, std::uint64_t process) const {
  epoll_event event{EPOLLIN, {}};
  event.data.u64 = process != 0 ? process : static_cast<std::uint64_t>(fd.get());
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd.get(), &event) != 0) {
    throw_system_error("watch a descriptor");
  }
}

Endpoint::Reached Endpoint::reach(const Address& address, const Patience& patience,
                                  std::shared_ptr<Peer>& peer) {
  if (const std::lock_guard lock(mutex_); peers_.contains(address.process)) {
    peer = peers_[address.process];
    return Reached::yes;
  }
  Dialled dialled;
  while ((dialled = dial(listener_name(address.process), SOCK_SEQPACKET)).busy) {
    if (!patience.pause()) return Reached::timed_out;
  }
  if (!dialled.socket ||
      !send(dialled.socket, {Packet::Kind::hello, local_proof(key_of(address))})) {
    return Reached::dead;
  }
  if (!patience.await(dialled.socket.get(), POLLIN)) return Reached::timed_out;
  Packet welcome{};
  std::vector<Fd> descriptors;
  if (receive(dialled.socket, welcome, descriptors) != Received::packet) return Reached::dead;
  if (descriptors.empty()) {
    errno = EMFILE;  // The kernel drops what the receiver has no room for.
    throw_system_error("receive a descriptor");
  }

  auto fresh = std::make_shared<Peer>();
  fresh->socket_ = std::move(dialled.socket);
  fresh->doorbell_page_ = Mapping(descriptors[0], kDoorbellBytes);
  if (descriptors.size() > 1) fresh->pidfd_ = std::move(descriptors[1]);
  const std::lock_guard lock(mutex_);
  const auto [known, added] = peers_.emplace(address.process, fresh);
  if (added) {
    // A peer says nothing after its welcome and never closes a link, so any event is its end.
    watch(fresh->socket_, address.process);
    if (fresh->pidfd_) watch(fresh->pidfd_, address.process);
  }
  peer = known->second;
  return Reached::yes;
}

bool Endpoint::send_segment(const Peer& peer, GroupId group, const Fd& segment) const {
  return send(peer.socket_, {Packet::Kind::segment, {}, group}, {segment.get()});
}

Fd Endpoint::take_segment(GroupId group) {
  const std::lock_guard lock(mutex_);
  auto found = segments_.extract(group);
  return found ? std::move(found.mapped()) : Fd();
}

void Endpoint::serve() {
  constexpr int kSweepMilliseconds = 5000;
  std::array<epoll_event, 64> events{};
  while (true) {
    const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), kSweepMilliseconds);
    for (int index = 0; index < ready; ++index) {
      const std::uint64_t key = events[index].data.u64;
      const auto number = static_cast<int>(key);
      if ((key & kProcessBit) != 0) {
        bury(key);
      } else if (number != listener_.get()) {
        if (callers_.contains(number) && !hear(callers_[number])) callers_.erase(number);
      } else if (Fd socket = accept_from(listener_)) {
        watch(socket);
        const int accepted = socket.get();
        callers_[accepted] = {std::move(socket), Clock::now() + kTimeToShowSecret};
      }
    }
    const TimePoint now = Clock::now();
    std::erase_if(callers_, [now](const auto& entry) { return entry.second.admit_by < now; });
  }
}

bool Endpoint::hear(Caller& caller) {
  Packet packet{};
  std::vector<Fd> descriptors;
  const Received received = receive(caller.socket, packet, descriptors);
  if (received != Received::packet) return received == Received::nothing_yet;
  if (caller.admit_by != kNever) {
    if (packet.kind != Packet::Kind::hello ||
        !same_digest(packet.proof, local_proof(key_of(address_))))
      return false;
    caller.admit_by = kNever;
    std::vector<int> mine{doorbell_file_.get()};
    if (self_->pidfd_) mine.push_back(self_->pidfd_.get());
    return send(caller.socket, {Packet::Kind::welcome}, mine);
  }
  if (packet.kind == Packet::Kind::segment && !descriptors.empty()) {
    const std::lock_guard lock(mutex_);
    segments_[packet.group] = std::move(descriptors[0]);
  }
  return true;
}

void Endpoint::bury(std::uint64_t process) {
  const std::lock_guard lock(mutex_);
  const auto found = peers_.extract(process);
  if (!found) return;
  Peer& peer = *found.mapped();
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, peer.socket_.get(), nullptr);
  if (peer.pidfd_) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, peer.pidfd_.get(), nullptr);
  peer.dead_ = true;
  doorbell().ring(kAllSleepers);
}

}  // namespace closeranks::internal
