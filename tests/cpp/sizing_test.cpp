#include "platform/sizing.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <numeric>
#include <vector>

#include "base/copy.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

class CacheTree : public ::testing::Test {
 protected:
  void add(int index, int level, const char* size) const {
    const auto folder = root_ / concat("sys/devices/system/cpu/cpu3/cache/index", index);
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "level") << level << '\n';
    std::ofstream(folder / "size") << size << '\n';
  }
  Caches read() const { return Caches::of(3, root_); }

 private:
  void TearDown() override { std::filesystem::remove_all(root_); }

  std::filesystem::path root_ = concat(::testing::TempDir(), "caches-", getpid());
};

TEST_F(CacheTree, GivesTheSecondAndTheLastLevel) {
  add(0, 1, "48K");
  add(1, 1, "32K");
  add(2, 2, "2048K");
  add(3, 3, "107520K");
  EXPECT_EQ(read().second_level, 2U << 20);
  EXPECT_EQ(read().last_level, 105U << 20);
}

TEST_F(CacheTree, TheSecondLevelMayBeTheLast) {
  add(0, 1, "64K");
  add(1, 2, "1024K");
  EXPECT_EQ(read().last_level, 1U << 20);
}

TEST_F(CacheTree, WhatCannotBeReadKeepsItsTypicalSize) {
  EXPECT_EQ(read().second_level, 512U << 10);
  add(0, 2, "");
  add(1, 3, "8192K");
  EXPECT_EQ(read().second_level, 512U << 10);
  EXPECT_EQ(read().last_level, 8U << 20);
}

TEST(ThreadsFor, TakesHalfOfTheRanksOwnCores) {
  EXPECT_EQ(threads_for(1, 2, std::nullopt, 2), 1);
  EXPECT_EQ(threads_for(6, 12, std::nullopt, 2), 3);
  EXPECT_EQ(threads_for(64, 128, std::nullopt, 2), 8);
}

TEST(ThreadsFor, UnboundRanksShareTheCoresAndTheQuota) {
  EXPECT_EQ(threads_for(16, 16, std::nullopt, 4), 2);
  EXPECT_EQ(threads_for(16, 16, std::nullopt, 32), 1);
  EXPECT_EQ(threads_for(32, 64, 8.5, 2), 2);
}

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

}  // namespace
}  // namespace closeranks::internal
