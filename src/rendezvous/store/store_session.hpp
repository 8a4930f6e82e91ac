#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "base/crypto/tls.hpp"
#include "rendezvous/store/entries.hpp"

namespace closeranks::internal {

/// One end of a connection to our own store, without the socket. The ends exchange nonces and
/// prove that they hold the job's key; then entries flow. The client proves it first, so that a
/// stranger who connects gets nothing to test guesses against.
///
/// If both ends ask for it, the entries flow over TLS. If only one does, the ranks need the store
/// to find that out, and their addresses are encrypted anyway.
class StoreSession {
 public:
  enum class Role : std::uint8_t { client, server };
  enum class State : std::uint8_t { hello, proving, starting_tls, open, wrong_key, broken };

  StoreSession(Role role, std::string job, bool encrypt = false);

  /// Adds to `log` the entries that follow the handshake.
  void hear(std::string_view bytes, EntryLog& log);
  /// The bytes of the handshake to send next.
  std::string take_reply() { return std::exchange(reply_, {}); }
  /// The bytes to send for `entries`, once it is open.
  std::string wrap(std::string_view entries);

  const std::string& last_key() const { return last_key_; }
  State state() const { return state_; }
  bool open() const { return state_ == State::open; }
  bool failed() const { return state_ == State::wrong_key || state_ == State::broken; }

 private:
  std::string unwrap(std::string_view bytes);
  std::string take_records();
  State start_tls();
  State on_hello(const Entry& entry);
  State on_proof(const Entry& entry);

  Role role_;
  std::string job_;
  std::string nonces_;  ///< Ours at first, then the client's and the server's.
  State state_ = State::hello;
  EntryReader reader_;
  std::string reply_;
  std::string last_key_;
  std::unique_ptr<TlsSession> tls_;
};

/// A name for the job that others may see.
std::string public_name(const std::string& job);

}  // namespace closeranks::internal
