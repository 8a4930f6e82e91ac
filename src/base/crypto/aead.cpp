#include "base/crypto/aead.hpp"

#include <memory>

#include "base/crypto/openssl.hpp"
#include "base/hmac.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kAeadNonceBytes = 12;
constexpr int kAeadTagBytes = 16;

Digest subkey(std::string_view key, const char* use, std::string_view context) {
  return hmac_sha256(key, concat("closeranks aead ", use, " ", context));
}

/// Transforms `text` in place, and writes `tag` or checks it.
bool run_gcm(bool encrypts, const Digest& key, std::string_view nonce, std::string& text,
             std::string& tag) {
  const openssl::Library library;
  const auto require = [&](bool done) {
    if (!done) throw Error("could not use AES-GCM: " + library.error());
  };
  require(static_cast<bool>(library));
  const std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> owner(
      library->EVP_CIPHER_CTX_new(), library->EVP_CIPHER_CTX_free);
  evp_cipher_ctx_st* cipher = owner.get();
  auto* bytes = reinterpret_cast<unsigned char*>(text.data());
  int count = 0;
  require(cipher != nullptr &&
          library->EVP_CipherInit_ex(cipher, library->EVP_aes_256_gcm(), nullptr, key.data(),
                                     reinterpret_cast<const unsigned char*>(nonce.data()),
                                     encrypts ? 1 : 0) == 1 &&
          library->EVP_CipherUpdate(cipher, bytes, &count, bytes, static_cast<int>(text.size())) ==
              1);
  const auto use_tag = [&](int command) {
    require(library->EVP_CIPHER_CTX_ctrl(cipher, command, kAeadTagBytes, tag.data()) == 1);
  };
  if (!encrypts) use_tag(openssl::kAeadSetTag);
  const bool sound = library->EVP_CipherFinal_ex(cipher, bytes + count, &count) == 1;
  if (!encrypts) return sound;
  require(sound);
  use_tag(openssl::kAeadGetTag);
  return true;
}

}  // namespace

// The nonce is a MAC of the message, so two messages never share one.
std::string encrypt_message(std::string_view key, std::string_view context,
                            std::string_view plain) {
  const Digest mac = hmac_sha256(bytes_of(subkey(key, "nonce", context)), plain);
  const std::string_view nonce = bytes_of(mac).substr(0, kAeadNonceBytes);
  std::string text(plain);
  std::string tag(kAeadTagBytes, '\0');
  run_gcm(true, subkey(key, "key", context), nonce, text, tag);
  return concat(nonce, tag, text);
}

std::optional<std::string> decrypt_message(std::string_view key, std::string_view context,
                                           std::string_view encrypted) {
  if (encrypted.size() < kAeadNonceBytes + kAeadTagBytes) return std::nullopt;
  std::string tag(encrypted.substr(kAeadNonceBytes, kAeadTagBytes));
  std::string text(encrypted.substr(kAeadNonceBytes + kAeadTagBytes));
  if (!run_gcm(false, subkey(key, "key", context), encrypted, text, tag)) return std::nullopt;
  return text;
}

}  // namespace closeranks::internal
