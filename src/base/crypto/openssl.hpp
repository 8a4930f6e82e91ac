#pragma once

#include <cstddef>
#include <cstdint>
#include <shared_mutex>
#include <string>
#include <type_traits>

// The few parts of OpenSSL 3 that encryption needs. They are declared here and loaded at run time,
// so that no build lacks encryption and no plain job needs the library. A test compares these
// declarations with OpenSSL's headers.

// NOLINTBEGIN(readability-identifier-naming)
struct bio_method_st;
struct bio_st;
struct engine_st;
struct evp_cipher_ctx_st;
struct evp_cipher_st;
struct ossl_init_settings_st;
struct ssl_ctx_st;
struct ssl_method_st;
struct ssl_st;
// NOLINTEND(readability-identifier-naming)

namespace closeranks::internal::openssl {

using ClientKeyCallback = unsigned(ssl_st*, const char*, char*, unsigned, unsigned char*, unsigned);
using ServerKeyCallback = unsigned(ssl_st*, const char*, unsigned char*, unsigned);

// clang-format off
#define CLOSERANKS_OPENSSL_FUNCTIONS(X)                                                         \
  X(BIO_ctrl_pending, std::size_t(bio_st*))                                                     \
  X(BIO_free, int(bio_st*))                                                                     \
  X(BIO_new, bio_st*(const bio_method_st*))                                                     \
  X(BIO_read, int(bio_st*, void*, int))                                                         \
  X(BIO_s_mem, const bio_method_st*())                                                          \
  X(BIO_write, int(bio_st*, const void*, int))                                                  \
  X(ERR_clear_error, void())                                                                    \
  X(ERR_get_error, unsigned long())                                                             \
  X(ERR_reason_error_string, const char*(unsigned long))                                        \
  X(EVP_CIPHER_CTX_ctrl, int(evp_cipher_ctx_st*, int, int, void*))                              \
  X(EVP_CIPHER_CTX_free, void(evp_cipher_ctx_st*))                                              \
  X(EVP_CIPHER_CTX_new, evp_cipher_ctx_st*())                                                   \
  X(EVP_CipherFinal_ex, int(evp_cipher_ctx_st*, unsigned char*, int*))                          \
  X(EVP_CipherInit_ex, int(evp_cipher_ctx_st*, const evp_cipher_st*, engine_st*,                \
                           const unsigned char*, const unsigned char*, int))                    \
  X(EVP_CipherUpdate, int(evp_cipher_ctx_st*, unsigned char*, int*, const unsigned char*, int)) \
  X(EVP_aes_256_gcm, const evp_cipher_st*())                                                    \
  X(OPENSSL_atexit, int(void (*)()))                                                            \
  X(OPENSSL_init_ssl, int(std::uint64_t, const ossl_init_settings_st*))                         \
  X(SSL_CTX_clear_options, std::uint64_t(ssl_ctx_st*, std::uint64_t))                           \
  X(SSL_CTX_ctrl, long(ssl_ctx_st*, int, long, void*))                                          \
  X(SSL_CTX_new, ssl_ctx_st*(const ssl_method_st*))                                             \
  X(SSL_CTX_set_ciphersuites, int(ssl_ctx_st*, const char*))                                    \
  X(SSL_CTX_set_num_tickets, int(ssl_ctx_st*, std::size_t))                                     \
  X(SSL_CTX_set_psk_client_callback, void(ssl_ctx_st*, openssl::ClientKeyCallback*))            \
  X(SSL_CTX_set_psk_server_callback, void(ssl_ctx_st*, openssl::ServerKeyCallback*))            \
  X(SSL_do_handshake, int(ssl_st*))                                                             \
  X(SSL_free, void(ssl_st*))                                                                    \
  X(SSL_get_error, int(const ssl_st*, int))                                                     \
  X(SSL_get_ex_data, void*(const ssl_st*, int))                                                 \
  X(SSL_key_update, int(ssl_st*, int))                                                          \
  X(SSL_new, ssl_st*(ssl_ctx_st*))                                                              \
  X(SSL_peek, int(ssl_st*, void*, int))                                                         \
  X(SSL_read, int(ssl_st*, void*, int))                                                         \
  X(SSL_session_reused, int(const ssl_st*))                                                     \
  X(SSL_set_accept_state, void(ssl_st*))                                                        \
  X(SSL_set_bio, void(ssl_st*, bio_st*, bio_st*))                                               \
  X(SSL_set_connect_state, void(ssl_st*))                                                       \
  X(SSL_set_ex_data, int(ssl_st*, int, void*))                                                  \
  X(SSL_write, int(ssl_st*, const void*, int))                                                  \
  X(TLS_method, const ssl_method_st*())
// clang-format on

inline constexpr std::uint64_t kInitNoAtexit = 0x80000;
inline constexpr std::uint64_t kAllowNoDheKex = 0x400;
inline constexpr int kSetMinProtoVersion = 123;
inline constexpr int kSetMaxProtoVersion = 124;
inline constexpr int kSetSessCacheMode = 44;
inline constexpr int kTls13Version = 0x304;
inline constexpr int kKeyUpdateNotRequested = 0;
inline constexpr int kErrorWantRead = 2;
inline constexpr int kAeadGetTag = 0x10;
inline constexpr int kAeadSetTag = 0x11;

struct Functions {
#define CLOSERANKS_MEMBER(name, ...) std::add_pointer_t<__VA_ARGS__> name;
  CLOSERANKS_OPENSSL_FUNCTIONS(CLOSERANKS_MEMBER)
#undef CLOSERANKS_MEMBER
};

/// The library, for the length of a few calls on one thread. Making the first loads it, or throws
/// closeranks::Error.
class Library {
 public:
  Library();

  /// False once the program's exit has shut OpenSSL down, which our threads may outlive.
  explicit operator bool() const { return running_; }
  const Functions* operator->() const { return &functions_; }
  /// Why the last call has failed.
  std::string error() const;

 private:
  const Functions& functions_;
  std::shared_lock<std::shared_mutex> lock_;
  bool running_;
};

}  // namespace closeranks::internal::openssl
