#include "rendezvous/store/store_session.hpp"

#include <array>
#include <cstring>

#include "base/hmac.hpp"
#include "base/system.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

using Role = StoreSession::Role;

constexpr std::size_t kNonceBytes = 16;
// The last byte of a nonce, which the proofs thus cover.
constexpr char kAsksForTls = 'e';
constexpr const char* kProof = "proof";
constexpr const char* kRefusal = "refused";

Role opposite(Role role) { return role == Role::client ? Role::server : Role::client; }

std::string hello_of(Role role) {
  return role == Role::client ? "closeranks store client 1" : "closeranks store server 1";
}

Digest proof_of(Role role, const std::string& job, const std::string& nonces) {
  return hmac_sha256(job, hello_of(role) + nonces);
}

}  // namespace

StoreSession::StoreSession(Role role, std::string job, bool encrypt)
    : role_(role), job_(std::move(job)) {
  while (nonces_.size() < kNonceBytes) nonces_ += bytes_of(random_word());
  nonces_.back() = encrypt ? kAsksForTls : '\0';
  if (role_ == Role::client) reply_ = encode({hello_of(role_), nonces_});
}

void StoreSession::hear(std::string_view bytes, EntryLog& log) {
  if (!failed()) reader_.feed(tls_ ? unwrap(bytes) : std::string(bytes));
  while (!failed()) {
    const auto entry = reader_.next();
    if (reader_.broken()) state_ = State::broken;
    if (!entry) return;
    if (state_ == State::hello) {
      state_ = on_hello(*entry);
    } else if (state_ == State::proving) {
      state_ = on_proof(*entry);
    } else if (log.add(*entry)) {
      last_key_ = entry->key;
    } else {
      state_ = State::broken;
    }
  }
}

StoreSession::State StoreSession::on_hello(const Entry& entry) {
  if (entry.key != hello_of(opposite(role_)) || entry.value.size() != kNonceBytes) {
    return State::broken;
  }
  if (role_ == Role::server) {
    reply_ += encode({hello_of(role_), nonces_});
    nonces_.insert(0, entry.value);
  } else {
    nonces_ += entry.value;
    reply_ += encode({kProof, std::string(bytes_of(proof_of(role_, job_, nonces_)))});
  }
  return State::proving;
}

StoreSession::State StoreSession::on_proof(const Entry& entry) {
  if (role_ == Role::client && entry.key == kRefusal) return State::wrong_key;
  Digest offered{};
  if (entry.key != kProof || entry.value.size() != offered.size()) return State::broken;
  std::memcpy(offered.data(), entry.value.data(), offered.size());
  const bool proven = same_digest(offered, proof_of(opposite(role_), job_, nonces_));
  if (role_ == Role::server) {
    reply_ += proven ? encode({kProof, std::string(bytes_of(proof_of(role_, job_, nonces_)))})
                     : encode({kRefusal, ""});
  }
  if (!proven) return State::wrong_key;
  const bool both_ask = nonces_[kNonceBytes - 1] == kAsksForTls && nonces_.back() == kAsksForTls;
  return both_ask ? start_tls() : State::open;
}

StoreSession::State StoreSession::start_tls() {
  reader_ = {};  // What has come in the clear must not pass for entries.
  tls_ = std::make_unique<TlsSession>(
      role_ == Role::client ? TlsSession::Role::client : TlsSession::Role::server,
      hmac_sha256(job_, "closeranks store session key" + nonces_));
  reply_ += take_records();
  return State::starting_tls;
}

std::string StoreSession::take_records() {
  Bytes records;
  tls_->take_output(records);
  return std::string(as_text(records));
}

std::string StoreSession::unwrap(std::string_view bytes) {
  tls_->feed(std::as_bytes(std::span(bytes)));
  if (state_ == State::starting_tls) reply_ += take_records();
  std::string entries;
  std::array<std::byte, 4096> room;
  while (const std::size_t got = tls_->read(room)) entries += as_text({room.data(), got});
  state_ = tls_->failed() ? State::broken : tls_->established() ? State::open : state_;
  return entries;
}

std::string StoreSession::wrap(std::string_view entries) {
  if (!tls_) return std::string(entries);
  tls_->write(std::as_bytes(std::span(entries)));
  return take_records();
}

std::string public_name(const std::string& job) {
  std::uint64_t word = 0;
  std::memcpy(&word, hmac_sha256(job, "closeranks job name").data(), sizeof word);
  return concat(word);
}

}  // namespace closeranks::internal
