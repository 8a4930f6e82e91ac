#include "rendezvous/join/signing.hpp"

#include <cstring>
#include <stdexcept>

#include "base/hmac.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

Digest seal_of(const std::string& key, Errand errand, std::string_view body) {
  return hmac_sha256(key, concat("door ", static_cast<int>(errand), " ", body));
}

}  // namespace

std::string seal(const std::string& key, Errand errand, std::string_view body) {
  if (body.size() > kLongestSealed - sizeof(Digest)) {
    throw std::invalid_argument(concat("a card of ", body.size(), " bytes is too long to send"));
  }
  return concat(bytes_of(seal_of(key, errand, body)), body);
}

std::optional<std::string> unseal(const std::string& key, Errand errand, std::string_view sealed) {
  Digest claimed{};
  if (sealed.size() < sizeof claimed || sealed.size() > kLongestSealed) return std::nullopt;
  std::memcpy(claimed.data(), sealed.data(), sizeof claimed);
  const std::string_view body = sealed.substr(sizeof claimed);
  if (!same_digest(claimed, seal_of(key, errand, body))) return std::nullopt;
  return std::string(body);
}

}  // namespace closeranks::internal
