#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/hmac.hpp"
#include "base/settings.hpp"

namespace closeranks::internal {

/// Two processes prove to each other that they hold the listener's key, without sending it:
///
///   dialler:  who it is, whom it wants, a nonce
///   listener: a nonce, and its proof over all that
///   dialler:  its own proof
///   listener: whether it takes this connection
///
/// Every message has a fixed size, so a stranger cannot make either side hold more than that.
class Handshake {
 public:
  enum class State {
    listening,
    awaiting_proof,
    proved,  ///< The peer has proved itself. The owner goes on with answer().
    awaiting_decision,
    accepted,
    declined,
    failed,
  };

  static Handshake of_dialler(const Digest& key, std::uint64_t self, std::uint64_t target,
                              Fabric fabric);
  static Handshake of_listener(const Digest& key, std::uint64_t self);

  State state() const { return state_; }
  /// The dialler's, once it is proved.
  std::uint64_t dialler() const { return hello_.dialler; }
  Fabric fabric() const { return hello_.ucx != 0 ? Fabric::ucx : Fabric::tcp; }

  /// How many bytes feed() takes at most, so that none of the stream after the handshake is read.
  std::size_t wanted() const;
  void feed(std::string_view bytes);
  /// A dialler sends its proof, and a listener whether it will `take` the connection.
  void answer(bool take = true);
  std::string take_output() { return std::exchange(output_, {}); }

 private:
  using Nonce = std::array<std::uint64_t, 2>;

  struct Hello {
    std::uint64_t magic;
    std::uint64_t dialler;
    std::uint64_t target;
    std::uint64_t ucx;
    Nonce nonce;
  };

  Handshake(const Digest& key, bool dialling) : key_(key), dialling_(dialling) {}
  Digest proof(bool of_dialler) const;
  State after(std::string_view message);

  Digest key_;
  bool dialling_;
  State state_ = State::listening;
  Hello hello_{};
  Nonce listener_nonce_{};
  std::string input_;
  std::string output_;
};

}  // namespace closeranks::internal
