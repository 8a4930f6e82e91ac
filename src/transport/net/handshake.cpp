#include "transport/net/handshake.hpp"

#include "base/hash.hpp"
#include "base/serialize.hpp"
#include "base/system.hpp"
#include "transport/group_id.hpp"

namespace closeranks::internal {
namespace {

constexpr std::uint64_t kMagic = mix(hash_text("closeranks link"), kProtocolVersion);

}  // namespace

Handshake Handshake::of_dialler(const Digest& key, std::uint64_t self, std::uint64_t target,
                                Fabric fabric, Purpose purpose) {
  Handshake handshake(key, true);
  handshake.hello_ = {kMagic,
                      self,
                      target,
                      fabric == Fabric::ucx,
                      purpose == Purpose::data,
                      {random_word(), random_word()}};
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
      return (dialling_ ? sizeof(Nonce) : sizeof(Answer)) + sizeof(Digest) - input_.size();
    case State::awaiting_decision:
      return sizeof(Answer) + sizeof(Digest) - input_.size();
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
  const auto if_proved = [&](const char* step, State next) {
    return same_digest(reader.get<Digest>(), proof(step)) ? next : State::failed;
  };
  if (state_ == State::awaiting_proof && dialling_) {
    listener_nonce_ = reader.get<Nonce>();
    return if_proved("listener", State::proved);
  }
  if (state_ != State::listening) {
    answer_ = reader.get<Answer>();
    return dialling_ ? if_proved("decision", State::decided) : if_proved("dialler", State::proved);
  }
  const auto hello = reader.get<Hello>();
  if (hello.magic != kMagic || hello.target != hello_.target) return State::failed;
  hello_ = hello;
  listener_nonce_ = {random_word(), random_word()};
  output_.append(bytes_of(listener_nonce_)).append(bytes_of(proof("listener")));
  return State::awaiting_proof;
}

void Handshake::answer(std::uint64_t number, Decision decision) {
  answer_ = {number, decision};
  output_.append(bytes_of(answer_)).append(bytes_of(proof(dialling_ ? "dialler" : "decision")));
  state_ = dialling_ ? State::awaiting_decision : State::decided;
}

Digest Handshake::session_key() const { return proof("session key"); }

// The step is part of the proof, so that none can be played back as another.
Digest Handshake::proof(std::string step) const {
  step.append(bytes_of(hello_)).append(bytes_of(listener_nonce_)).append(bytes_of(answer_));
  return hmac_sha256(bytes_of(key_), step);
}

}  // namespace closeranks::internal
