#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace closeranks::internal {

using Digest = std::array<std::uint8_t, 32>;

Digest hmac_sha256(std::string_view key, std::string_view message);

/// Takes the same time wherever they differ.
bool same_digest(const Digest& left, const Digest& right);

template <class T>
requires std::has_unique_object_representations_v<T> std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace closeranks::internal
