#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>
#include <set>

#include "membership/membership_protocol.hpp"
#include "transport/group_set.hpp"

namespace closeranks::internal {
namespace {

TEST(GroupSet, HoldsWhatASetHolds) {
  std::mt19937 random(1);
  const auto draw = [&] {
    return GroupId{random() % 12 - 3, random() % 3 == 0 ? 0 : random() % 12 - 3};
  };
  for (int round = 0; round < 50; ++round) {
    GroupSet runs;
    std::set<GroupId> oracle;
    for (int step = 0; step < 150; ++step) {
      const GroupId group = draw();
      runs.insert(group);
      oracle.insert(group);
      for (const GroupId probe : {group, draw(), draw()})
        ASSERT_EQ(runs.contains(probe), oracle.contains(probe));
    }
  }
}

TEST(GroupSet, StoresEpochsAndSplitsAsRuns) {
  GroupSet groups;
  for (std::uint64_t number = 1; number <= 1000; ++number) {
    groups.insert({7, number});
    groups.insert({5000 + (number ^ 1), 0});
  }
  EXPECT_EQ(groups.runs(), 4);
}

/// Councils whose letters arrive at once, except at one that is frozen.
class Councils {
 public:
  static constexpr int kSize = 3;

  Councils() {
    for (int rank = 0; rank < kSize; ++rank) all_.emplace_back(std::chrono::seconds(1));
  }

  Council& operator[](int rank) { return all_[rank]; }

  void open(GroupId group) {
    for (int rank = 0; rank < kSize; ++rank)
      all_[rank].open(group, {{0, 1, 2}, {0, 1, 2}, rank}, false);
  }

  void run_for_seconds(int seconds, int frozen = -1) {
    for (int tick = 0; tick < 100 * seconds; ++tick) {
      now_ += std::chrono::milliseconds(10);
      for (int rank = 0; rank < kSize; ++rank) {
        if (rank == frozen) continue;
        for (const auto& [sender, letter] : std::exchange(letters_[rank], {}))
          all_[rank].receive(sender, letter, now_);
        Council::Progress progress = all_[rank].advance(now_);
        for (auto& [receiver, letter] : progress.mail)
          letters_[receiver].emplace_back(rank, std::move(letter));
        for (const auto& [group, news] : progress.news) latest[rank] = news;
      }
    }
  }

  std::map<int, Proceedings> latest;

 private:
  std::deque<Council> all_;
  std::map<ProcessId, std::vector<std::pair<ProcessId, Bytes>>> letters_;
  TimePoint now_;
};

TEST(ClosedEpochs, AreRememberedOnlyWhileAStragglerCanAsk) {
  Councils councils;
  const GroupId group{1, 0};
  councils.open(group);
  for (const int rank : {0, 1}) councils[rank].ask_to_shrink(group, {});
  councils.run_for_seconds(5, 2);
  for (const int rank : {0, 1}) councils[rank].close(group);
  councils.run_for_seconds(5, 2);
  for (const int rank : {0, 1}) EXPECT_EQ(councils[rank].epitaphs(), 1);

  councils[2].ask_to_shrink(group, {});
  councils.run_for_seconds(1);
  EXPECT_TRUE(councils.latest[2].evicted);
  councils[2].close(group);
  councils.run_for_seconds(1);
  for (const int rank : {0, 1, 2}) EXPECT_EQ(councils[rank].epitaphs(), 0);
}

}  // namespace
}  // namespace closeranks::internal
