#include "base/hmac.hpp"

#include <bit>
#include <string>

namespace closeranks::internal {
namespace {

constexpr std::size_t kBlockBytes = 64;

// SHA-256's constants are the first 32 fractional bits of the roots of the first primes.
template <std::size_t Count>
constexpr std::array<std::uint32_t, Count> root_fractions(int degree) {
  __extension__ using Wide = unsigned __int128;
  std::array<std::uint32_t, Count> fractions{};
  std::size_t found = 0;
  for (std::uint64_t number = 2; found < Count; ++number) {
    bool prime = true;
    for (std::uint64_t divisor = 2; divisor * divisor <= number; ++divisor) {
      prime = prime && number % divisor != 0;
    }
    if (!prime) continue;
    std::uint64_t root = 0;
    for (int bit = 36; bit >= 0; --bit) {
      const Wide trial = root | std::uint64_t{1} << bit;
      if (trial * trial * (degree == 3 ? trial : 1) <= Wide{number} << (32 * degree)) {
        root = static_cast<std::uint64_t>(trial);
      }
    }
    fractions[found++] = static_cast<std::uint32_t>(root);
  }
  return fractions;
}

using State = std::array<std::uint32_t, 8>;

void compress(State& state, std::string_view block) {
  static constexpr auto kRoundConstants = root_fractions<64>(3);
  using std::rotr;
  std::array<std::uint32_t, 64> words{};
  for (std::size_t index = 0; index < kBlockBytes; ++index) {
    words[index / 4] = words[index / 4] << 8 | static_cast<std::uint8_t>(block[index]);
  }
  for (std::size_t index = 16; index < words.size(); ++index) {
    const std::uint32_t far = words[index - 15];
    const std::uint32_t near = words[index - 2];
    words[index] = words[index - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) +
                   words[index - 7] + (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  State working = state;
  for (std::size_t round = 0; round < words.size(); ++round) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const std::uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) +
                                ((e & f) ^ (~e & g)) + kRoundConstants[round] + words[round];
    const std::uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t index = 0; index < state.size(); ++index) state[index] += working[index];
}

Digest sha256(std::string message) {
  const std::uint64_t bits = message.size() * 8;
  message += '\x80';
  while (message.size() % kBlockBytes != kBlockBytes - sizeof bits) message += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) message += static_cast<char>(bits >> shift);

  static constexpr State kInitialState = root_fractions<8>(2);
  State state = kInitialState;
  for (std::size_t start = 0; start < message.size(); start += kBlockBytes) {
    compress(state, std::string_view(message).substr(start, kBlockBytes));
  }
  Digest digest{};
  for (std::size_t index = 0; index < digest.size(); ++index) {
    digest[index] = static_cast<std::uint8_t>(state[index / 4] >> (24 - 8 * (index % 4)));
  }
  return digest;
}

}  // namespace

Digest hmac_sha256(std::string_view key, std::string_view message) {
  std::string block(key);
  if (block.size() > kBlockBytes) block = std::string(bytes_of(sha256(block)));
  block.resize(kBlockBytes);
  const auto keyed = [&](char pad, std::string_view text) {
    std::string padded = block;
    for (char& byte : padded) byte = static_cast<char>(byte ^ pad);
    return sha256(padded.append(text));
  };
  return keyed('\x5c', bytes_of(keyed('\x36', message)));
}

bool same_digest(const Digest& left, const Digest& right) {
  volatile unsigned differences = 0;
  for (std::size_t index = 0; index < left.size(); ++index) {
    differences = differences | (left[index] ^ right[index]);
  }
  return differences == 0;
}

}  // namespace closeranks::internal
