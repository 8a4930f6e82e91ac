#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "transport/net/stream.hpp"

#include "base/socket/tcp.hpp"
#include "base/system.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

msghdr message_of(std::span<const iovec> parts) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return message;
}

// These would last for ever, and are no fault of the peer or the network.
void throw_if_own_fault(const char* action) {
  if (errno == EFAULT || errno == EBADF || errno == ENOTSOCK || errno == EINVAL)
    throw_system_error(action);
}

class TcpStream final : public Stream {
 public:
  explicit TcpStream(Fd socket) : socket_(std::move(socket)) {}

  // A broken connection is left for read() to find, after it has given what the peer sent before.
  std::size_t write(std::span<const iovec> parts) override {
    const msghdr message = message_of(parts);
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (sent < 0) is_lasting_error("send");
    return sent < 0 ? 0 : static_cast<std::size_t>(sent);
  }

  std::size_t read(std::span<const iovec> parts) override {
    msghdr message = message_of(parts);
    const ssize_t got = parts.size() == 1
                            ? recv(socket_.get(), parts[0].iov_base, parts[0].iov_len, 0)
                            : recvmsg(socket_.get(), &message, 0);
    if (got > 0) return static_cast<std::size_t>(got);
    ended_ = got == 0 || is_lasting_error("receive");
    return 0;
  }

  bool ended() const override { return ended_; }
  std::string failure() const override { return error_ == 0 ? "" : describe_errno(error_); }

  // The kernel goes on sending for a process that has ended, but only until the peer sends it
  // something: then it resets the connection and drops whatever has not left.
  std::size_t unsent() override { return queued(SIOCOUTQNSD); }
  std::size_t unacknowledged() override { return queued(SIOCOUTQ); }
  bool sends_at_once() const override { return true; }

  int descriptor() const override { return socket_.get(); }

  std::uint32_t prepare_to_sleep(bool wants_room) override {
    return wants_room ? EPOLLIN | EPOLLOUT : EPOLLIN;
  }

 private:
  // The kernel gives a connection's error only once, to whichever call comes first.
  bool is_lasting_error(const char* action) {
    throw_if_own_fault(action);
    if (errno == EAGAIN || errno == EINTR || errno == ENOMEM || errno == ENOBUFS) return false;
    if (error_ == 0) error_ = errno;
    return true;
  }

  std::size_t queued(unsigned long request) const {
    int bytes = 0;
    return ioctl(socket_.get(), request, &bytes) == 0 ? static_cast<std::size_t>(bytes) : 0;
  }

  Fd socket_;
  bool ended_ = false;
  int error_ = 0;
};

}  // namespace

std::unique_ptr<Stream> make_tcp_stream(Fd socket) {
  // A heartbeat has to wait behind whatever the kernel has taken.
  constexpr int kMostUnsent = 512 << 10;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kMostUnsent, sizeof kMostUnsent);
  return std::make_unique<TcpStream>(std::move(socket));
}

}  // namespace closeranks::internal
