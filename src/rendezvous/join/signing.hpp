#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace closeranks::internal {

enum class JoinMessage : std::uint8_t {
  request = 1,  ///< From a newcomer, with its peer info.
  beacon,       ///< From a member: its sender's host takes join requests.
};

inline constexpr std::size_t kLongestSigned = 4096;

/// Signs `body`, and does not hide it. Throws std::invalid_argument if it is too long.
std::string sign(const std::string& key, JoinMessage kind, std::string_view body);

/// The body, or nothing unless it was signed with `key` as a message of this `kind`.
std::optional<std::string> verify(const std::string& key, JoinMessage kind,
                                  std::string_view signed_bytes);

}  // namespace closeranks::internal
