#include "base/hmac.hpp"

#include <gtest/gtest.h>

#include <string>
#include <tuple>
#include <vector>

namespace closeranks::internal {
namespace {

std::string pattern(int length) {
  std::string bytes;
  for (int index = 0; index < length; ++index) bytes += static_cast<char>(index * 7 + 1);
  return bytes;
}

std::string hex(const Digest& digest) {
  std::string text;
  for (const std::uint8_t byte : digest) {
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return text;
}

// The digests come from Python's hmac module. The lengths lie round the padding's edges.
TEST(Hmac, MatchesAnIndependentImplementation) {
  const std::vector<std::tuple<int, int, std::string>> cases{
      {0, 0, "b613679a0814d9ec772f95d778c35fc5ff1697c493715653c6c712144292c5ad"},
      {3, 55, "bb936d9725f73906b76c93ed9bae34065c34194acc00e5a47074dfb94f1bf759"},
      {64, 56, "1072f633ae87b23a04891896326f37ecbcb6f2da7b458c95ee67375625e5329f"},
      {65, 64, "28b6d3f66a9d324032cf57a1e37e8c234defb7a048412cfaa9ca72ae20a84fb1"},
      {131, 1000, "fe8d01dda1f8bfaf88e6000dadbf0aa58ffb49110c14af2aa7f7aaf060bd65fe"},
  };
  for (const auto& [key, message, expected] : cases) {
    EXPECT_EQ(hex(hmac_sha256(pattern(key), pattern(message))), expected);
  }
  Digest changed = hmac_sha256("key", "message");
  EXPECT_TRUE(same_digest(changed, hmac_sha256("key", "message")));
  changed.back() ^= 1;
  EXPECT_FALSE(same_digest(changed, hmac_sha256("key", "message")));
}

}  // namespace
}  // namespace closeranks::internal
