#include "transport/net/handshake.hpp"

#include "base/hash.hpp"
#include "base/serialize.hpp"
#include "base/system.hpp"
#include "transport/group_id.hpp"

namespace closeranks::internal {
namespace {

constexpr std::uint64_t kMagic = mix(hash_text("closeranks link"), kProtocolVersion);
constexpr char kTaken = 'y';
constexpr char kDeclined = 'n';

}  // namespace

Handshake Handshake::of_dialler(const Digest& key, std::uint64_t self, std::uint64_t target,
                                Fabric fabric) {
  Handshake handshake(key, true);
  handshake.hello_ = {kMagic, self, target, fabric == Fabric::ucx, {random_word(), random_word()}};
  handshake.output_ = bytes_of(handshake.hello_);
  handshake.state_ = State::awaiting_proof;
  return handshake;
}

Handshake Handshake::of_listener(const Digest& key, std::uint64_t self) {
  Handshake handshake(key, false);
  handshake.hello_.target = self;
  return handshake;
}

std::size_t Handshake::wanted() const {
  switch (state_) {
    case State::listening:
      return sizeof(Hello) - input_.size();
    case State::awaiting_proof:
      return (dialling_ ? sizeof(Nonce) : 0) + sizeof(Digest) - input_.size();
    case State::awaiting_decision:
      return 1 - input_.size();
    default:
      return 0;
  }
}

void Handshake::feed(std::string_view bytes) {
  input_ += bytes.substr(0, wanted());
  if (!input_.empty() && wanted() == 0) state_ = after(std::exchange(input_, {}));
}

Handshake::State Handshake::after(std::string_view message) {
  Reader reader(std::as_bytes(std::span(message)));
  if (state_ == State::awaiting_decision) {
    return message[0] == kTaken ? State::accepted : State::declined;
  }
  if (state_ == State::awaiting_proof) {
    if (dialling_) listener_nonce_ = reader.get<Nonce>();
    return same_digest(reader.get<Digest>(), proof(!dialling_)) ? State::proved : State::failed;
  }
  const auto hello = reader.get<Hello>();
  if (hello.magic != kMagic || hello.target != hello_.target) return State::failed;
  hello_ = hello;
  listener_nonce_ = {random_word(), random_word()};
  output_.append(bytes_of(listener_nonce_)).append(bytes_of(proof(false)));
  return State::awaiting_proof;
}

void Handshake::answer(bool take) {
  if (dialling_) {
    output_ += bytes_of(proof(true));
    state_ = State::awaiting_decision;
  } else {
    output_ += take ? kTaken : kDeclined;
    state_ = take ? State::accepted : State::declined;
  }
}

// The role is part of the proof, so neither side's can be played back as the other's.
Digest Handshake::proof(bool of_dialler) const {
  std::string message = of_dialler ? "dialler" : "listener";
  return hmac_sha256(bytes_of(key_),
                     message.append(bytes_of(hello_)).append(bytes_of(listener_nonce_)));
}

}  // namespace closeranks::internal
