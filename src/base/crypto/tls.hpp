#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "base/crypto/openssl.hpp"
#include "base/handles.hpp"
#include "base/hmac.hpp"
#include "base/serialize.hpp"

namespace closeranks::internal {

/// One end of a TLS 1.3 connection, without the socket. The ends hold the same key, and use ECDHE
/// and no certificates, tickets or early data.
class TlsSession {
 public:
  enum class Role : std::uint8_t { client, server };

  /// Throws closeranks::Error.
  TlsSession(Role role, const Digest& key);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  /// Takes bytes from the peer.
  void feed(ByteSpan records);
  /// Appends the bytes that are due to the peer.
  void take_output(Bytes& records);

  bool established() const { return established_ && !failed(); }
  /// Only once it is established.
  void write(ByteSpan plain);
  /// Later writes use a new key.
  void update_key();
  /// Gives only bytes that have passed their check, and returns their number.
  std::size_t read(std::span<std::byte> room);
  bool can_read();

  bool failed() const { return !failure_.empty(); }
  const std::string& failure() const { return failure_; }

 private:
  void shake_hands(const openssl::Library& library);
  void fail_unless_waiting(const openssl::Library& library, int result);

  Digest key_;
  ssl_st* ssl_ = nullptr;
  bio_st* input_ = nullptr;  ///< `ssl_` owns these two.
  bio_st* output_ = nullptr;
  bool established_ = false;
  std::string failure_;
  ForkGuard fork_guard_;
};

}  // namespace closeranks::internal
