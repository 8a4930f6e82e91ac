#include "platform/sizing.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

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

}  // namespace
}  // namespace closeranks::internal
