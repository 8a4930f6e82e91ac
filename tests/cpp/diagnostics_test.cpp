#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "diagnostics/blame.hpp"
#include "diagnostics/job_status.hpp"
#include "ranks.hpp"

namespace closeranks::testing {
namespace {

using std::chrono::milliseconds;

// Under TSan this shows that answering races with no call.
TEST(Status, AnswersWhileCallsRun) {
  run_ranks({2}, [](Communicator& comm) {
    std::atomic<int> answers{0};
    std::atomic<bool> stop{false};
    std::thread asker([&] {
      while (!stop) {
        EXPECT_EQ(internal::describe_jobs(internal::ask_processes({getpid()}).own, true).size(), 1);
        EXPECT_EQ(comm.stats().bytes % sizeof(int), 0);
        ++answers;
      }
    });
    std::uint64_t rounds = 0;
    for (int fewest = 0; fewest < 10; ++rounds) {
      int sent = 0;
      int got = 0;
      const Work receiving = comm.recv({&got, 1}, any_source, 0, Mode::async);
      comm.send({&sent, 1}, 1 - comm.rank());
      receiving.wait();
      comm.split(0)->barrier();
      fewest = answers;
      comm.all_reduce({&fewest, 1}, {&fewest, 1}, Op::min);
    }
    stop = true;
    asker.join();
    EXPECT_EQ(comm.stats().calls, 4 * rounds);
    EXPECT_EQ(comm.stats().bytes, 3 * sizeof(int) * rounds);
    comm.barrier();
  });
}

// Small blocking calls take the fast path whenever the ranks come together.
TEST(CallLog, HoldsTheSameForBlockingAndBackgroundCalls) {
  run_ranks({2}, [](Communicator& world) {
    constexpr int kRounds = 500;
    for (const Mode mode : {Mode::blocking, Mode::async}) {
      Communicator comm = *world.split(0);
      std::vector<std::int16_t> half(3);
      std::vector<std::int16_t> whole(6);
      for (int round = 0; round < kRounds; ++round) {
        comm.all_reduce(whole, whole, Op::sum, mode).wait();
        comm.all_gather(half, whole, mode).wait();
        comm.all_to_all(whole, whole, mode).wait();
        comm.reduce_scatter(whole, half, Op::sum, mode).wait();
        comm.barrier(std::nullopt, mode).wait();
        comm.broadcast(comm.rank() == 0 ? Array(half) : Array(), half, 0, mode).wait();
      }
      EXPECT_EQ(comm.stats().calls, 6 * kRounds);
      EXPECT_EQ(comm.stats().bytes, (12 + 6 + 12 + 12 + 0 + 6) * kRounds);
      expect_error<Mismatch>(
          "after #2998 reduce_scatter(6 int16), #2999 barrier, #3000 broadcast(3 int16)",
          [&] { comm.broadcast(half, half, comm.rank()); });
    }
  });
}

TEST(Blame, FallsOnlyOnTimeOutsideCallsWhileAnotherWaits) {
  constexpr internal::GroupId kGroup{1, 0};
  internal::Blame blame([](int, internal::TimePoint, internal::TimePoint) {});
  const auto at = [&](int time) { blame.set_time(internal::TimePoint(milliseconds(time))); };
  for (int process = 0; process < 3; ++process) blame.join(process, kGroup, process, {0, 1, 2});
  at(100);
  blame.enter(0, kGroup, 1);
  at(103);
  blame.block(1, 1);
  at(120);
  blame.enter(2, kGroup, 1);
  at(150);
  blame.block(1, -1);
  at(154);
  blame.enter(1, kGroup, 1);
  at(200);
  blame.enter(2, kGroup, 2);
  at(201);
  blame.break_group(kGroup);
  at(900);
  for (int process = 0; process < 3; ++process) blame.end(process);

  EXPECT_EQ(blame.account_of(0).held_up, milliseconds(1));
  EXPECT_EQ(blame.account_of(1).held_up, milliseconds(3 + 4 + 1));
  EXPECT_EQ(blame.account_of(2).held_up, milliseconds(20));
  EXPECT_EQ(blame.account_of(1).blocked, milliseconds(47));
  EXPECT_EQ(blame.account_of(1).came_last, 1);
  EXPECT_EQ(blame.account_of(2).came_last, 0);
}

}  // namespace
}  // namespace closeranks::testing
