#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace closeranks::internal {

enum class Errand : std::uint8_t {
  knock = 1,  ///< From a newcomer, with its card.
  beacon,     ///< From a member: one can knock where this came from.
};

inline constexpr std::size_t kLongestSealed = 4096;

/// Signs `body`, and does not hide it. Throws std::invalid_argument if it is too long.
std::string seal(const std::string& key, Errand errand, std::string_view body);

/// The body, or nothing unless it was sealed under `key` for `errand`.
std::optional<std::string> unseal(const std::string& key, Errand errand, std::string_view sealed);

}  // namespace closeranks::internal
