#include "base/copy.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace closeranks::internal {
namespace {

TEST(StreamBytes, CopiesJustItsRangeAtEveryAlignment) {
  std::vector<std::uint8_t> source(500);
  std::iota(source.begin(), source.end(), 1);
  for (std::size_t offset = 0; offset < 70; ++offset) {
    for (const std::size_t bytes : {0, 1, 127, 128, 129, 191, 192, 333}) {
      std::vector<std::uint8_t> copied(source.size());
      std::vector<std::uint8_t> expected = copied;
      std::copy_n(source.data() + 3, bytes, expected.data() + offset);
      stream_bytes(copied.data() + offset, source.data() + 3, bytes);
      ASSERT_EQ(copied, expected) << bytes << " bytes at " << offset;
    }
  }
}

TEST(CopyTwice, FillsBothTargetsWhateverTheirAlignments) {
  std::vector<std::byte> source(1000);
  for (std::size_t at = 0; at < source.size(); ++at)
    source[at] = static_cast<std::byte>(at % 251 + 1);
  for (std::size_t offset = 0; offset < 70; ++offset) {
    for (const std::size_t bytes : {0, 127, 128, 129, 333}) {
      std::vector<std::byte> expected(source.size());
      const std::size_t second = 500 + offset * 7 % 64;
      for (const std::size_t target : {offset, second})
        std::copy_n(source.data() + 3, bytes, expected.data() + target);
      for (const bool streams : {false, true}) {
        std::vector<std::byte> copied(source.size());
        copy_twice(copied.data() + offset, copied.data() + second, source.data() + 3, bytes,
                   streams);
        ASSERT_TRUE(copied == expected) << bytes << " bytes at " << offset << " and " << second;
      }
    }
  }
}

TEST(StreamBoth, CopiesJustItsRangesWhateverTheirAlignments) {
  std::vector<std::byte> source(1000);
  for (std::size_t at = 0; at < source.size(); ++at)
    source[at] = static_cast<std::byte>(at % 251 + 1);
  for (std::size_t offset = 0; offset < 140; ++offset) {
    for (const std::size_t bytes : {0, 127, 128, 129, 192, 333}) {
      std::vector<std::byte> copied(source.size());
      std::vector<std::byte> expected = copied;
      const std::size_t first = offset / 2;
      const std::size_t second = 500 + offset * 7 % 64;
      std::copy_n(source.data() + 3, bytes, expected.data() + first);
      std::copy_n(source.data() + 600, bytes, expected.data() + second);
      stream_both({copied.data() + first, source.data() + 3},
                  {copied.data() + second, source.data() + 600}, bytes);
      ASSERT_TRUE(copied == expected) << bytes << " bytes at " << first << " and " << second;
    }
  }
}

}  // namespace
}  // namespace closeranks::internal
