#include "transport/ucx/wire_up.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/system.hpp"

namespace closeranks::internal::ucx {
namespace {

constexpr std::uint32_t kMagic = 0x31584355;  // "UCX1"
constexpr std::size_t kLongestGreeting = std::size_t{1} << 16;

struct Preamble {
  std::uint32_t magic;
  std::uint32_t address_bytes;
  std::uint64_t token;
};

}  // namespace

WireUp::WireUp(Fd socket, const Fd& watcher, const Greeting& ours)
    : socket_(std::move(socket)), watcher_(watcher.get()) {
  const Preamble preamble{kMagic, static_cast<std::uint32_t>(ours.worker_address.size()),
                          ours.token};
  unsent_.assign(reinterpret_cast<const char*>(&preamble), sizeof preamble);
  unsent_ += ours.worker_address;
  epoll_event event{EPOLLIN | EPOLLOUT | EPOLLET, {.u64 = ours.token}};
  if (epoll_ctl(watcher_, EPOLL_CTL_ADD, socket_.get(), &event) != 0) {
    throw_system_error("watch a socket");
  }
}

std::optional<Greeting> WireUp::advance() {
  send_some();
  receive_some();
  Preamble preamble{};
  if (peer_gone_ || received_.size() < sizeof preamble) return std::nullopt;
  std::memcpy(&preamble, received_.data(), sizeof preamble);
  const std::size_t whole = sizeof preamble + preamble.address_bytes;
  peer_gone_ = preamble.magic != kMagic || preamble.address_bytes == 0 ||
               whole > kLongestGreeting || received_.size() > whole;
  if (peer_gone_ || received_.size() < whole) return std::nullopt;
  greeted_ = true;
  return Greeting{preamble.token, std::exchange(received_, {}).substr(sizeof preamble)};
}

void WireUp::hang_up() {
  if (!socket_) return;
  epoll_ctl(watcher_, EPOLL_CTL_DEL, socket_.get(), nullptr);
  socket_.reset();
}

// A failure is left for receive_some() to find.
void WireUp::send_some() {
  if (unsent_.empty()) return;
  const ssize_t sent =
      send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent > 0) unsent_.erase(0, sent);
}

void WireUp::receive_some() {
  std::array<char, 1024> buffer{};
  while (!peer_gone_) {
    const ssize_t got = recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN) return;
    peer_gone_ = got <= 0 || greeted_ || received_.size() > kLongestGreeting;
    if (!peer_gone_) received_.append(buffer.data(), got);
  }
}

}  // namespace closeranks::internal::ucx
