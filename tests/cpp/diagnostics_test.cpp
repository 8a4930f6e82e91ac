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
