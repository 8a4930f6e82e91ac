// Feeds everything that parses what a peer sends. The first byte of an input says which part.

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "base/crypto/aead.hpp"
#include "control/fault_message.hpp"
#include "fuzzing.hpp"
#include "lifecycle/join_grant.hpp"
#include "lifecycle/peer_info.hpp"
#include "pipes.hpp"
#include "transport/net/handshake.hpp"
#include "transport/net/tls_stream.hpp"
#include "transport/ucx/wire_up.hpp"

namespace closeranks::internal {
namespace {

/// An honest exchange, in which the script may change or replace any message.
void fuzz_handshake(Script& script) {
  using State = Handshake::State;
  const Digest key{1};
  const bool same_key = script.flip();
  std::array sides{
      Handshake::of_dialler(key, 1, 2, script.flip() ? Fabric::tcp : Fabric::ucx, Purpose::data),
      Handshake::of_listener(same_key ? key : Digest{2}, 2)};
  std::array<std::string, 2> said;
  std::array<std::string, 2> heard;
  for (int turn = 0; turn < 4; ++turn) {
    const int speaker = turn % 2;
    const int hearer = 1 - speaker;
    std::string message = sides[speaker].take_output();
    said[speaker] += message;
    const int meddling = script.below(8);
    if (meddling == 1) message = as_text(script.take(script.get()));
    if (meddling == 2) message = said[hearer].substr(script.get() % (said[hearer].size() + 1));
    if (meddling == 3 && !message.empty()) message[script.get() % message.size()] ^= script.get();
    const std::size_t piece = 1 + script.get();
    for (std::size_t at = 0; at < message.size() && sides[hearer].wanted() != 0;) {
      require(sides[hearer].wanted() <= 64);
      const std::string part = message.substr(at, std::min(piece, sides[hearer].wanted()));
      sides[hearer].feed(part);
      heard[hearer] += part;
      at += part.size();
    }
    if (sides[hearer].state() == State::proved) {
      require(same_key && heard[hearer] == said[speaker]);
      sides[hearer].answer(script.get(), static_cast<Handshake::Decision>(script.below(3)));
    }
    if (hearer == 0 && sides[0].state() == State::decided) {
      require(sides[0].decision() == sides[1].decision() && sides[0].number() == sides[1].number());
    }
    if (same_key && heard[0] == said[1] && heard[1] == said[0]) {
      require(sides[hearer].state() != State::failed);
    }
  }
}

/// Two TLS streams, between which the script changes, adds and drops bytes. Whatever is read must
/// be what was written.
void fuzz_tls(Script& script) {
  using Role = TlsSession::Role;
  std::array<Pipe, 2> pipes;
  const std::array streams{
      make_tls_stream(std::make_unique<PipeStream>(pipes[0], pipes[1]), Role::client, {1}),
      make_tls_stream(std::make_unique<PipeStream>(pipes[1], pipes[0]), Role::server, {1})};
  std::array<std::size_t, 2> written{};
  std::array<std::size_t, 2> read{};
  const auto byte_at = [](std::size_t position) { return std::byte(position % 251); };
  const auto move = [&](int side, std::size_t to_write, std::size_t to_read) {
    Bytes bytes(std::max(to_write, to_read));
    for (std::size_t at = 0; at < to_write; ++at) bytes[at] = byte_at(written[side] + at);
    const auto split = [&](std::size_t count) {
      return std::array{iovec{bytes.data(), count / 3},
                        iovec{bytes.data() + count / 3, count - count / 3}};
    };
    written[side] += streams[side]->write(split(to_write));
    const std::size_t got = streams[side]->read(split(to_read));
    for (std::size_t at = 0; at < got; ++at) require(bytes[at] == byte_at(read[side]++));
    require(read[side] <= written[1 - side]);
  };
  constexpr std::size_t kMostBytes = 70'000;
  bool meddled = false;
  for (int act = 0; act < 40 && !script.over(); ++act) {
    Pipe& pipe = pipes[act % 2];
    const int meddling = pipe.waiting() == 0 ? 0 : script.below(12);
    const std::size_t at = pipe.consumed + script.size() % (pipe.waiting() + 1);
    if (meddling == 1 && at < pipe.bytes.size()) pipe.bytes[at] ^= std::byte{script.get()};
    if (meddling == 2) append(pipe.bytes, script.take(script.get()));
    if (meddling == 3) pipe.consumed = at;
    if (meddling == 4) pipe.piece = script.size();
    meddled |= meddling >= 1 && meddling <= 3;
    const std::size_t to_write = script.size() % kMostBytes;
    move(act % 2, to_write, script.size() % kMostBytes);
  }
  for (Pipe& pipe : pipes) pipe.piece = SIZE_MAX;
  for (int turn = 0; !meddled && (read[0] != written[1] || read[1] != written[0]); ++turn) {
    require(turn < 200 && !streams[turn % 2]->ended());
    move(turn % 2, 0, kMostBytes);
  }
}

void fuzz_encrypted_message(Script& script) {
  std::string bytes = encrypt_message("key", "context", "text");
  const std::string whole = bytes;
  bytes.resize(script.get() % (bytes.size() + 1));
  bytes += as_text(script.rest());
  require(decrypt_message("key", "context", bytes).has_value() == (bytes == whole));
}

void fuzz_fault_message(Script& script) {
  const int size = 1 + script.get();
  const ByteSpan bytes = script.rest();
  const FaultMessage control = FaultMessage::decode(bytes, size);
  for (const int rank : control.late) require(rank >= 0 && rank < size);
  for (const int rank : control.behind) require(rank >= 0 && rank < size);
  require(as_text(bytes).starts_with(as_text(control.encode())));
}

void fuzz_peer_info(Script& script) {
  std::string text(script.flip() ? PeerInfo{}.encode().substr(0, sizeof kProtocolVersion) : "");
  text += as_text(script.rest());
  require(text.starts_with(PeerInfo::decode(text).encode()));
}

void fuzz_net_address(Script& script) {
  const std::string text(as_text(script.rest()));
  const NetAddress info = NetAddress::decode(text);
  require(info.addresses.size() * sizeof(IpAddress) < text.size());
  for (const OfferedAddress& offered : info.addresses) {
    require(IpAddress::parse(offered.address.text()) == offered.address);
  }
}

void fuzz_join_grant(Script& script) {
  JoinGrant sample{{1, 2}, script.flip()};
  for (int member = script.below(4); member > 0; --member) {
    sample.add_newcomer({{}, NetAddress{1, false, {IpAddress()}}});
  }
  Bytes bytes = sample.encode();
  while (!script.over()) bytes[script.size() % bytes.size()] ^= std::byte{script.get()};
  const JoinGrant grant = JoinGrant::decode(bytes);
  require(grant.infos.size() == grant.members.size());
  for (std::size_t rank = 0; rank < grant.members.size(); ++rank) {
    require(grant.origins.at(rank) >= 0 && grant.origins[rank] < grant.width);
  }
}

void fuzz_ucx_wire_up(Script& script) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const Fd peer(ends[1]);
  const Fd watcher(epoll_create1(0), "create an epoll set");
  ucx::WireUp wire_up(Fd(ends[0]), watcher, {1, "address"});
  wire_up.advance();
  // The peer starts with some of the hello that it got, which has the right magic number.
  std::string bytes(script.below(32), '\0');
  bytes.resize(std::max<ssize_t>(0, recv(peer.get(), bytes.data(), bytes.size(), 0)));
  const std::size_t piece = 1 + script.size();
  bytes += as_text(script.rest());
  bool wired_up = false;
  for (std::size_t at = 0; at < bytes.size() && !wire_up.peer_gone(); at += piece) {
    const std::size_t count = std::min(piece, bytes.size() - at);
    send(peer.get(), bytes.data() + at, count, MSG_NOSIGNAL);
    if (const auto hello = wire_up.advance()) {
      require(!std::exchange(wired_up, true) && !hello->worker_address.empty());
      require(bytes.substr(0, at + count).ends_with(hello->worker_address));
    }
  }
}

template <void (*Decode)(Script&)>
void or_refusal(Script& script) {
  try {
    Decode(script);
  } catch (const Error&) {
    return;
  }
}

constexpr std::array<void (*)(Script&), 10> kParts{fuzz_handshake,
                                                   fuzz_frames,
                                                   fuzz_ranks,
                                                   or_refusal<fuzz_fault_message>,
                                                   or_refusal<fuzz_peer_info>,
                                                   or_refusal<fuzz_net_address>,
                                                   or_refusal<fuzz_join_grant>,
                                                   fuzz_ucx_wire_up,
                                                   fuzz_tls,
                                                   fuzz_encrypted_message};

}  // namespace
}  // namespace closeranks::internal

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using closeranks::internal::kParts;
  closeranks::internal::Script script(std::as_bytes(std::span(data, size)));
  kParts[script.below(kParts.size())](script);
  return 0;
}
