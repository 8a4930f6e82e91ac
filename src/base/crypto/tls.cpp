#include "base/crypto/tls.hpp"

#include <algorithm>
#include <climits>
#include <cstring>

#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

using openssl::Library;

// The callbacks run inside a call that holds the Library already.
decltype(openssl::Functions::SSL_get_ex_data) key_of_session = nullptr;

unsigned give_key(ssl_st* ssl, const char* /*identity*/, unsigned char* key, unsigned room) {
  if (room < sizeof(Digest)) return 0;
  std::memcpy(key, key_of_session(ssl, 0), sizeof(Digest));
  return sizeof(Digest);
}

unsigned give_name_and_key(ssl_st* ssl, const char* /*hint*/, char* identity, unsigned name_room,
                           unsigned char* key, unsigned room) {
  constexpr char kIdentity[] = "closeranks";
  if (name_room < sizeof kIdentity) return 0;
  std::memcpy(identity, kIdentity, sizeof kIdentity);
  return give_key(ssl, identity, key, room);
}

// Each setting is made here, whatever the host's openssl.cnf says. These callbacks need SHA-256.
ssl_ctx_st* make_context(const Library& library) {
  using namespace openssl;
  ssl_ctx_st* context = library->SSL_CTX_new(library->TLS_method());
  if (context == nullptr ||
      library->SSL_CTX_ctrl(context, kSetMinProtoVersion, kTls13Version, nullptr) != 1 ||
      library->SSL_CTX_ctrl(context, kSetMaxProtoVersion, kTls13Version, nullptr) != 1 ||
      library->SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
      library->SSL_CTX_set_num_tickets(context, 0) != 1) {
    throw Error("could not set up TLS: " + library.error());
  }
  library->SSL_CTX_ctrl(context, kSetSessCacheMode, 0, nullptr);
  library->SSL_CTX_clear_options(context, kAllowNoDheKex);
  key_of_session = library->SSL_get_ex_data;
  library->SSL_CTX_set_psk_client_callback(context, give_name_and_key);
  library->SSL_CTX_set_psk_server_callback(context, give_key);
  return context;
}

int clipped(std::size_t bytes) { return static_cast<int>(std::min<std::size_t>(bytes, INT_MAX)); }

}  // namespace

TlsSession::TlsSession(Role role, const Digest& key) : key_(key) {
  const Library library;
  if (!library) throw Error("could not start TLS: " + library.error());
  static ssl_ctx_st* const context = make_context(library);
  ssl_ = library->SSL_new(context);
  input_ = library->BIO_new(library->BIO_s_mem());
  output_ = library->BIO_new(library->BIO_s_mem());
  if (ssl_ == nullptr || input_ == nullptr || output_ == nullptr ||
      library->SSL_set_ex_data(ssl_, 0, key_.data()) != 1) {
    library->BIO_free(input_);
    library->BIO_free(output_);
    library->SSL_free(ssl_);
    throw Error("could not start TLS: " + library.error());
  }
  library->SSL_set_bio(ssl_, input_, output_);
  (role == Role::client ? library->SSL_set_connect_state : library->SSL_set_accept_state)(ssl_);
  shake_hands(library);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the library.
TlsSession::~TlsSession() {
  if (fork_guard_.inherited()) return;
  if (const Library library; library) library->SSL_free(ssl_);
}

void TlsSession::fail_unless_waiting(const Library& library, int result) {
  if (library->SSL_get_error(ssl_, result) != openssl::kErrorWantRead) failure_ = library.error();
}

// A server that shows a certificate, in place of the key, would also complete the handshake.
void TlsSession::shake_hands(const Library& library) {
  const int result = library->SSL_do_handshake(ssl_);
  if (result != 1) return fail_unless_waiting(library, result);
  established_ = library->SSL_session_reused(ssl_) == 1;
  if (!established_) failure_ = "the peer does not hold the key";
}

void TlsSession::feed(ByteSpan records) {
  if (failed() || records.empty()) return;
  const Library library;
  if (!library ||
      library->BIO_write(input_, records.data(), clipped(records.size())) != std::ssize(records)) {
    failure_ = library.error();
  } else if (!established_) {
    shake_hands(library);
  }
}

void TlsSession::take_output(Bytes& records) {
  const Library library;
  const std::size_t bytes = library ? library->BIO_ctrl_pending(output_) : 0;
  if (bytes != 0) library->BIO_read(output_, extend(records, bytes), clipped(bytes));
}

void TlsSession::write(ByteSpan plain) {
  if (!established() || plain.empty()) return;
  const Library library;
  if (!library ||
      library->SSL_write(ssl_, plain.data(), clipped(plain.size())) != std::ssize(plain)) {
    failure_ = library.error();
  }
}

void TlsSession::update_key() {
  const Library library;
  if (!library || library->SSL_key_update(ssl_, openssl::kKeyUpdateNotRequested) != 1) {
    failure_ = library.error();
  }
}

bool TlsSession::can_read() {
  const Library library;
  if (!library || !established()) return false;
  std::byte first{};
  const int got = library->SSL_peek(ssl_, &first, 1);
  if (got <= 0) fail_unless_waiting(library, got);
  return got > 0;
}

std::size_t TlsSession::read(std::span<std::byte> room) {
  const Library library;
  std::size_t given = 0;
  while (library && established() && given < room.size()) {
    const int got = library->SSL_read(ssl_, &room[given], clipped(room.size() - given));
    if (got <= 0) {
      fail_unless_waiting(library, got);
      break;
    }
    given += static_cast<std::size_t>(got);
  }
  return given;
}

}  // namespace closeranks::internal
