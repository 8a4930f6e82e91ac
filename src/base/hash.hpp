#pragma once

#include <cstdint>
#include <string_view>

namespace closeranks::internal {

/// Folds `value` into `state`. With either argument fixed it is a bijection, so two chains that
/// differ in exactly one value never collide. It is not cryptographic.
constexpr std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  const std::uint64_t product = ((state ^ value) + 0x632be59bd9b4e019) * 0x9e3779b97f4a7c15;
  return product ^ (product >> 29);
}

constexpr std::uint64_t hash_text(std::string_view text) {
  std::uint64_t state = text.size();
  for (const char letter : text) state = mix(state, static_cast<unsigned char>(letter));
  return state;
}

}  // namespace closeranks::internal
