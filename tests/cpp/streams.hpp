#pragma once

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "base/socket/tcp.hpp"
#include "base/socket/unix.hpp"
#include "ranks.hpp"
#include "transport/net/stream.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::testing {

#ifdef CLOSERANKS_HAS_UCX
inline constexpr bool kHasUcx = true;
#else
inline constexpr bool kHasUcx = false;
#endif

inline void keep_ucx_on_loopback() {
  setenv("UCX_TLS", "tcp", 1);
  setenv("UCX_NET_DEVICES", "lo", 1);
}

inline void await_events(int descriptor, std::uint32_t events) {
  pollfd watched{descriptor, static_cast<short>(events)};
  if (poll(&watched, 1, 20'000) != 1) throw std::runtime_error("the descriptor never fired");
}

inline void sleep_on(internal::Stream& stream, bool wants_room) {
  if (const auto events = stream.prepare_to_sleep(wants_room)) {
    await_events(stream.descriptor(), events);
  }
}

/// Where two processes that are yet to be forked will connect, over loopback.
class TestListener {
 public:
  TestListener() {
    const internal::Fd listener = internal::listen_on_port(0);
    port_ = internal::port_of(listener);
    listener_ = dup(listener.get());  // A fork closes every Fd.
  }
  TestListener(const TestListener&) = delete;
  TestListener& operator=(const TestListener&) = delete;
  ~TestListener() { close(listener_); }

  /// Rank 0 accepts, and any other calls.
  internal::Fd connect(int rank) const {
    if (rank == 0) {
      await_events(listener_, POLLIN);
      return internal::accept_anyone(internal::Fd(dup(listener_)));
    }
    internal::Fd socket = internal::start_connecting(internal::resolve("127.0.0.1").at(0), port_);
    await_events(socket.get(), POLLOUT);
    return socket;
  }

 private:
  int listener_;
  std::uint16_t port_;
};

/// Writes a known endless sequence to a stream, and checks that the same comes from it. Each call
/// offers three parts of random sizes.
class Traffic {
 public:
  explicit Traffic(std::unique_ptr<internal::Stream> stream, unsigned seed = 0)
      : stream_(std::move(stream)), random_(seed) {}

  internal::Stream& stream() { return *stream_; }
  std::size_t written() const { return written_; }
  std::size_t received() const { return received_; }

  std::size_t write_some(std::size_t most) {
    const std::size_t bytes = random_size(most);
    std::memcpy(buffer_.data(), sequence_at(written_), bytes);
    const std::size_t taken = stream_->write(split(bytes));
    std::memset(buffer_.data(), 0, taken);  // Spoils a stream that kept the pointer.
    written_ += taken;
    return taken;
  }

  std::size_t read_some(std::size_t most) {
    const std::size_t given = stream_->read(split(random_size(most)));
    if (std::memcmp(buffer_.data(), sequence_at(received_), given) != 0) {
      throw std::runtime_error("wrong bytes after " + std::to_string(received_));
    }
    received_ += given;
    return given;
  }

  /// Goes on until the totals are reached, and sleeps whenever nothing moves.
  void reach(std::size_t written, std::size_t received) {
    while (written_ < written || received_ < received) {
      std::size_t moved = 0;
      if (written_ < written) moved += write_some(written - written_);
      if (received_ < received) moved += read_some(received - received_);
      if (moved > 0) continue;
      if (stream_->ended()) {
        throw std::runtime_error("the stream ended after " + std::to_string(received_));
      }
      sleep_on(*stream_, written_ < written);
    }
  }

  void read_to_end() {
    while (!stream_->ended()) {
      if (read_some(kLargestCall) == 0 && !stream_->ended()) sleep_on(*stream_, false);
    }
  }

  void await_safety() {
    while (stream_->unsent() > 0) usleep(100);
  }

  static constexpr std::size_t kLargestCall = std::size_t{1} << 19;

 private:
  static const char* sequence_at(std::size_t position) {
    // A prime, so that no buffer's size is a multiple of it.
    static constexpr std::size_t kPeriod = 65521;
    static const std::vector<char> sequence = [] {
      std::vector<char> bytes(kPeriod + kLargestCall);
      std::generate_n(bytes.begin(), kPeriod, std::minstd_rand());
      for (std::size_t done = kPeriod; done < bytes.size(); done += kPeriod) {
        std::copy_n(bytes.begin(), std::min(kPeriod, bytes.size() - done), &bytes[done]);
      }
      return bytes;
    }();
    return &sequence[position % kPeriod];
  }

  std::size_t random_size(std::size_t most) {
    const std::size_t scale = kLargestCall >> random_() % 20;
    return std::min<std::size_t>(most, 1 + random_() % scale);
  }

  std::array<iovec, 3> split(std::size_t bytes) {
    const std::size_t first = random_() % (bytes + 1);
    const std::size_t second = random_() % (bytes - first + 1);
    char* start = buffer_.data();
    return {{{start, first},
             {start + first, second},
             {start + first + second, bytes - first - second}}};
  }

  std::unique_ptr<internal::Stream> stream_;
  std::mt19937 random_;
  std::vector<char> buffer_ = std::vector<char>(kLargestCall);
  std::size_t written_ = 0;
  std::size_t received_ = 0;
};

}  // namespace closeranks::testing
