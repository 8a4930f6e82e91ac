#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/hmac.hpp"
#include "base/settings.hpp"
#include "transport/net/connector.hpp"

namespace closeranks::internal {

/// Two processes prove to each other that they hold the listener's key, without sending it:
///
///   dialler:  who it is, whom it wants, what for, a nonce
///   listener: a nonce, and its proof over all that
///   dialler:  the connection's number, and its own proof
///   listener: whether it takes this connection, the highest number that it knows, and a proof
///
/// Every message has a fixed size, so a stranger cannot make either side hold more than that.
class Handshake {
 public:
  enum class State {
    listening,
    awaiting_proof,
    proved,  ///< The peer has proved itself. The owner goes on with answer().
    awaiting_decision,
    decided,
    failed,
  };

  enum class Decision : std::uint64_t { taken, declined, link_ended };

  static Handshake of_dialler(const Digest& key, std::uint64_t self, std::uint64_t target,
                              Fabric fabric, Purpose purpose);
  static Handshake of_listener(const Digest& key, std::uint64_t self);

  State state() const { return state_; }
  /// The dialler's, once it is proved.
  std::uint64_t dialler() const { return hello_.dialler; }
  Fabric fabric() const { return hello_.ucx != 0 ? Fabric::ucx : Fabric::tcp; }
  Purpose purpose() const { return hello_.data != 0 ? Purpose::data : Purpose::liveness; }
  /// The dialler's, until the listener's replaces it with the decision.
  std::uint64_t number() const { return answer_.number; }
  Decision decision() const { return answer_.decision; }

  /// For this connection alone, once both ends are proved.
  Digest session_key() const;

  /// How many bytes feed() takes at most, so that none of the stream after the handshake is read.
  std::size_t wanted() const;
  void feed(std::string_view bytes);
  /// Only a listener has a decision.
  void answer(std::uint64_t number, Decision decision = {});
  std::string take_output() { return std::exchange(output_, {}); }

 private:
  using Nonce = std::array<std::uint64_t, 2>;

  struct Hello {
    std::uint64_t magic;
    std::uint64_t dialler;
    std::uint64_t target;
    std::uint32_t ucx;
    std::uint32_t data;
    Nonce nonce;
  };

  struct Answer {
    std::uint64_t number;
    Decision decision;
  };

  Handshake(const Digest& key, bool dialling) : key_(key), dialling_(dialling) {}
  Digest proof(std::string step) const;
  State after(std::string_view message);

  Digest key_;
  bool dialling_;
  State state_ = State::listening;
  Hello hello_{};
  Nonce listener_nonce_{};
  Answer answer_{};
  std::string input_;
  std::string output_;
};

}  // namespace closeranks::internal
