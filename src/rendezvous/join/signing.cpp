#include "rendezvous/join/signing.hpp"

#include <cstring>
#include <stdexcept>

#include "base/hmac.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

Digest signature_of(const std::string& key, JoinMessage kind, std::string_view body) {
  return hmac_sha256(key, concat("join ", static_cast<int>(kind), " ", body));
}

}  // namespace

std::string sign(const std::string& key, JoinMessage kind, std::string_view body) {
  if (body.size() > kLongestSigned - sizeof(Digest)) {
    throw std::invalid_argument(
        concat("a join request of ", body.size(), " bytes is too long to send"));
  }
  return concat(bytes_of(signature_of(key, kind, body)), body);
}

std::optional<std::string> verify(const std::string& key, JoinMessage kind,
                                  std::string_view signed_bytes) {
  Digest claimed{};
  if (signed_bytes.size() < sizeof claimed || signed_bytes.size() > kLongestSigned)
    return std::nullopt;
  std::memcpy(claimed.data(), signed_bytes.data(), sizeof claimed);
  const std::string_view body = signed_bytes.substr(sizeof claimed);
  if (!same_digest(claimed, signature_of(key, kind, body))) return std::nullopt;
  return std::string(body);
}

}  // namespace closeranks::internal
