#include "transport/shm/endpoint.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/descriptor_limit.hpp"
#include "base/settings.hpp"
#include "base/socket/unix.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "platform/identity.hpp"
#include "transport/mailbox.hpp"

namespace closeranks::internal {
namespace {

/// RHEL 8's headers lack SYS_pidfd_open. x86-64 and Arm share the number.
constexpr long kPidfdOpen = 434;

constexpr std::size_t kDoorbellBytes = 4096;
constexpr std::chrono::seconds kTimeToShowSecret{30};

// An epoll key is a descriptor, or the id of a watched process, which has this bit set.
constexpr std::uint64_t kProcessBit = std::uint64_t{1} << 63;

constexpr std::size_t kLongestBody = 16 << 10;

struct Packet {
  enum class Kind : std::uint64_t { hello, welcome, segment, message, message_part } kind;
  Digest proof;
  GroupId group;
  std::uint64_t process;
};

bool send(const Fd& socket, const Packet& packet, const std::vector<int>& descriptors = {},
          ByteSpan body = {}) {
  Bytes bytes;
  put(bytes, packet);
  append(bytes, body);
  return send_packet(socket, bytes, descriptors);
}

Received receive(const Fd& socket, Packet& packet, std::vector<Fd>& descriptors, Bytes& body) {
  std::array<std::byte, sizeof packet + kLongestBody> room;
  std::span<std::byte> bytes = room;
  const Received received = receive_packet(socket, bytes, descriptors);
  if (received != Received::packet) return received;
  if (bytes.size() < sizeof packet) return Received::closed;
  Reader reader(bytes);
  packet = reader.get<Packet>();
  append(body, reader.rest());
  return received;
}

// The kernel drops what the receiver has no room for.
[[noreturn]] void throw_dropped_descriptor() {
  errno = EMFILE;
  throw_system_error("receive a descriptor");
}

std::string listener_name(std::uint64_t process) { return concat("closeranks/rank/", process); }

// Nobody can listen in on a Unix socket, so this proof needs no nonce.
Digest local_proof(const Digest& key) { return hmac_sha256(bytes_of(key), "local"); }

}  // namespace

void Peer::disconnect() {
  const std::lock_guard lock(socket_mutex_);
  socket_.reset();
  pidfd_.reset();
  doorbell_page_.detach();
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
  if (!self_) {
    auto self = std::make_shared<Peer>();
    self->doorbell_page_ = Mapping(kDoorbellBytes);
    self_ = std::move(self);
  }
  self_->doorbell_page_.attach(doorbell_file_);
  // Without pidfds (Linux before 5.3, some sandboxes) the hang-up alone reports a death.
  self_->pidfd_ = Fd(static_cast<int>(syscall(kPidfdOpen, getpid(), 0)));
  if (!self_->pidfd_ && note_if_out_of_descriptors(errno)) throw_system_error("open a pidfd");
  peers_[address_.process] = self_;
  watch(listener_);
  thread_.start("cr-local", [this, first = true]() mutable {
    if (std::exchange(first, false)) self_->liveness_futex().hold();
    serve();
  });
}

void Endpoint::stop() {
  thread_.stop([this] { shutdown(listener_.get(), SHUT_RDWR); });
  incoming_.clear();
  const std::lock_guard lock(mutex_);
  for (const auto& [process, peer] : std::exchange(peers_, {})) {
    if (peer == self_) continue;
    peer->dead_ = true;
    peer->disconnect();
  }
  if (self_) self_->disconnect();
  segments_.clear();
  unwanted_segments_ = {};
  for (Fd* own : {&listener_, &epoll_, &doorbell_file_}) own->reset();
}

void Endpoint::watch(const Fd& fd, std::uint64_t process) const {
  epoll_event event{EPOLLIN, {}};
  event.data.u64 = process != 0 ? process : static_cast<std::uint64_t>(fd.get());
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd.get(), &event) != 0) {
    throw_system_error("watch a descriptor");
  }
}

std::shared_ptr<Peer> Endpoint::make_dead_peer(std::uint64_t process) const {
  auto peer = std::make_shared<Peer>();
  peer->doorbell_page_ = Mapping(kDoorbellBytes);
  peer->dead_ = true;
  Mailbox::get().drop({Mailbox::Item::Kind::died, process});
  return peer;
}

std::shared_ptr<Peer> Endpoint::reach(const Address& address, const Waiter& waiter) {
  if (const std::lock_guard lock(mutex_); peers_.contains(address.process)) {
    return peers_[address.process];
  }
  Dialled dialled;
  while ((dialled = dial(listener_name(address.process), SOCK_SEQPACKET)).busy) {
    if (!waiter.pause()) return nullptr;
  }
  const Packet hello{Packet::Kind::hello, local_proof(key_of(address)), {}, address_.process};
  if (!dialled.socket || !send(dialled.socket, hello)) {
    return make_dead_peer(address.process);
  }
  if (!waiter.await(dialled.socket.get(), POLLIN)) return nullptr;
  Packet welcome{};
  std::vector<Fd> descriptors;
  if (Bytes body; receive(dialled.socket, welcome, descriptors, body) != Received::packet) {
    return make_dead_peer(address.process);
  }
  if (descriptors.empty()) throw_dropped_descriptor();

  auto fresh = std::make_shared<Peer>();
  fresh->socket_ = std::move(dialled.socket);
  fresh->doorbell_page_ = Mapping(descriptors[0], kDoorbellBytes);
  if (descriptors.size() > 1) fresh->pidfd_ = std::move(descriptors[1]);
  const std::lock_guard lock(mutex_);
  if (const auto known = peers_.find(address.process); known != peers_.end()) return known->second;
  // A peer says nothing after its welcome and never closes a link, so any event is its end.
  watch(fresh->socket_, address.process);
  if (fresh->pidfd_) watch(fresh->pidfd_, address.process);
  return peers_[address.process] = fresh;
}

ByteSpan Endpoint::send_control_message(const Peer& peer, ByteSpan message) {
  const std::lock_guard lock(peer.socket_mutex_);
  while (!message.empty()) {
    const ByteSpan body = message.first(std::min(message.size(), kLongestBody));
    const bool last = body.size() == message.size();
    if (!send(peer.socket_, {last ? Packet::Kind::message : Packet::Kind::message_part}, {}, body))
      break;
    message = message.subspan(body.size());
  }
  return message;
}

bool Endpoint::send_segment(const Peer& peer, GroupId group, const Fd& segment) const {
  const std::lock_guard lock(peer.socket_mutex_);
  return send(peer.socket_, {Packet::Kind::segment, {}, group}, {segment.get()});
}

Fd Endpoint::take_segment(GroupId group) {
  const std::lock_guard lock(mutex_);
  auto found = segments_.extract(group);
  if (found && !found.mapped()) throw_dropped_descriptor();
  return found ? std::move(found.mapped()) : Fd();
}

void Endpoint::refuse_segment(GroupId group) {
  const std::lock_guard lock(mutex_);
  segments_.erase(group);
  unwanted_segments_.insert(group);
}

void Endpoint::serve() {
  constexpr int kSweepMilliseconds = 5000;
  std::array<epoll_event, 64> events{};
  const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), kSweepMilliseconds);
  for (int index = 0; index < ready; ++index) {
    const std::uint64_t key = events[index].data.u64;
    const auto number = static_cast<int>(key);
    if ((key & kProcessBit) != 0) {
      mark_dead(key);
    } else if (number == listener_.get()) {
      accept_incoming();
    } else if (incoming_.contains(number) && !read_packets(incoming_[number])) {
      incoming_.erase(number);
    }
  }
  std::erase_if(incoming_, [](const auto& entry) { return entry.second.admit_by.passed(); });
}

void Endpoint::accept_incoming() {
  Fd socket = accept_from(listener_);
  if (!socket) return;
  watch(socket);
  const int accepted = socket.get();
  incoming_[accepted] = {std::move(socket), Deadline(kTimeToShowSecret)};
}

/// Reads all that has come. False if the caller is to be dropped.
bool Endpoint::read_packets(Incoming& incoming) {
  while (true) {
    Packet packet{};
    std::vector<Fd> descriptors;
    const Received received = receive(incoming.socket, packet, descriptors, incoming.message);
    if (received != Received::packet) return received == Received::nothing_yet;
    if (incoming.admit_by) {
      if (packet.kind != Packet::Kind::hello ||
          !same_digest(packet.proof, local_proof(key_of(address_))))
        return false;
      incoming.admit_by = {};
      incoming.process = packet.process;
      std::vector<int> mine{doorbell_file_.get()};
      if (self_->pidfd_) mine.push_back(self_->pidfd_.get());
      return send(incoming.socket, {Packet::Kind::welcome}, mine);
    }
    if (packet.kind == Packet::Kind::message) {
      Mailbox::get().drop(
          {Mailbox::Item::Kind::message, incoming.process, std::exchange(incoming.message, {})});
    } else if (packet.kind == Packet::Kind::segment) {
      const std::lock_guard lock(mutex_);
      if (unwanted_segments_.contains(packet.group)) continue;
      segments_[packet.group] = descriptors.empty() ? Fd() : std::move(descriptors[0]);
      doorbell().ring(kCallers);
    }
  }
}

void Endpoint::mark_dead(std::uint64_t process) {
  // What a process sent comes before its death.
  for (auto& [descriptor, incoming] : incoming_) {
    if (incoming.process == process) read_packets(incoming);
  }
  const std::lock_guard lock(mutex_);
  const auto found = peers_.extract(process);
  if (!found) return;
  Peer& peer = *found.mapped();
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, peer.socket_.get(), nullptr);
  if (peer.pidfd_) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, peer.pidfd_.get(), nullptr);
  using Kind = Mailbox::Item::Kind;
  const Kind kind = peer.page().has_backlog.load() ? Kind::died : Kind::drained;
  peer.dead_ = true;
  peer.disconnect();
  Mailbox::get().drop({kind, process});
  doorbell().ring(kAllSleepers);
}

}  // namespace closeranks::internal
