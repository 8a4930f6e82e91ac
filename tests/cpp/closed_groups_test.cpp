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

/// Protocols whose messages arrive at once, except at one that is frozen.
class Protocols {
 public:
  static constexpr int kSize = 3;

  Protocols() {
    for (int rank = 0; rank < kSize; ++rank) all_.emplace_back(std::chrono::seconds(1));
  }

  MembershipProtocol& operator[](int rank) { return all_[rank]; }

  void open(GroupId group) {
    for (int rank = 0; rank < kSize; ++rank)
      all_[rank].open(group, {{0, 1, 2}, {0, 1, 2}, rank}, false);
  }

  void run_for_seconds(int seconds, int frozen = -1) {
    for (int tick = 0; tick < 100 * seconds; ++tick) {
      now_ += std::chrono::milliseconds(10);
      for (int rank = 0; rank < kSize; ++rank) {
        if (rank == frozen) continue;
        for (const auto& [sender, message] : std::exchange(messages_[rank], {}))
          all_[rank].receive(sender, message, now_);
        MembershipProtocol::Progress progress = all_[rank].advance(now_);
        for (auto& [receiver, message] : progress.outgoing)
          messages_[receiver].emplace_back(rank, std::move(message));
        for (const auto& [group, news] : progress.news) latest[rank] = news;
      }
    }
  }

  std::map<int, RecoveryState> latest;

 private:
  std::deque<MembershipProtocol> all_;
  std::map<ProcessId, std::vector<std::pair<ProcessId, Bytes>>> messages_;
  TimePoint now_;
};

TEST(ClosedEpochs, AreRememberedOnlyWhileAStragglerCanAsk) {
  Protocols protocols;
  const GroupId group{1, 0};
  protocols.open(group);
  for (const int rank : {0, 1}) protocols[rank].ask_to_shrink(group, {});
  protocols.run_for_seconds(5, 2);
  for (const int rank : {0, 1}) protocols[rank].close(group);
  protocols.run_for_seconds(5, 2);
  for (const int rank : {0, 1}) EXPECT_EQ(protocols[rank].tombstones(), 1);

  protocols[2].ask_to_shrink(group, {});
  protocols.run_for_seconds(1);
  EXPECT_TRUE(protocols.latest[2].evicted);
  protocols[2].close(group);
  protocols.run_for_seconds(1);
  for (const int rank : {0, 1, 2}) EXPECT_EQ(protocols[rank].tombstones(), 0);
}

}  // namespace
}  // namespace closeranks::internal
