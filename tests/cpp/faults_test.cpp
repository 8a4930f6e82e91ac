#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>
#include <vector>

#include "base/waiter.hpp"
#include "lifecycle/init.hpp"
#include "ranks.hpp"

namespace closeranks::testing {
namespace {

using namespace std::chrono_literals;

// Longer than a test may take, so only noticing the fault can end a wait.
constexpr Seconds kForEver = 1h;

void expect_working(Communicator& comm) {
  std::array data{comm.rank() + 1};
  comm.all_reduce(data, data);
  EXPECT_EQ(data[0], comm.size() * (comm.size() + 1) / 2);
}

TEST(Mismatches, NameTheFieldAndLeaveAllAsItWas) {
  run_ranks({3}, [](Communicator& comm) {
    const bool odd = comm.rank() == 1;
    std::vector<float> data(300'000, 2.5F);
    std::vector<int> integers(data.size());
    const auto expect = [&](const std::string& text, const std::function<void()>& call) {
      expect_error<Mismatch>(text, call);
      EXPECT_EQ(data, std::vector<float>(data.size(), 2.5F));
      expect_working(comm);
    };
    expect("collective: ranks 0, 2 called all_reduce; rank 1 called barrier",
           [&] { odd ? comm.barrier() : comm.all_reduce(data, data); });
    expect("dtype: ranks 0, 2 passed float32; rank 1 passed int32",
           [&] { odd ? comm.all_reduce(integers, integers) : comm.all_reduce(data, data); });
    expect("count: ranks 0, 2 passed 300000; rank 1 passed 1", [&] {
      const Array part(data.data(), odd ? 1 : data.size());
      comm.all_reduce(part, part, Op::sum, Mode::async).wait();
    });
    expect("op: ranks 0, 2 passed sum; rank 1 passed max",
           [&] { comm.all_reduce(data, data, odd ? Op::max : Op::sum); });
    expect("root: ranks 0, 2 passed 0; rank 1 passed 1",
           [&] { comm.broadcast(data, data, odd ? 1 : 0); });
    expect("rank 1 sends shape (0,) to rank 0, which expects shape (1,)", [&] {
      const std::vector<std::int64_t> splits{odd ? 0 : 1, 1, odd ? 2 : 1};
      comm.all_to_all({{data.data(), 3}, 0, splits}, Array(data.data() + 3, 3));
    });
  });
}

TEST(Faults, AnExceptionThatUnwindsPastAPendingWorkEndsItsCall) {
  run_ranks({2, kForEver}, [](Communicator& comm) {
    Communicator other = comm.split(0).value();
    std::vector<int> data(1000, 7);
    if (comm.rank() == 1) {
      other.barrier();
      expect_error<Error>("rank 0 left a pending call with an exception",
                          [&] { comm.all_reduce(data, data); });
      return;
    }
    try {
      std::vector<int> freed_by_unwinding(1000, 1);
      const Work pending =
          comm.all_reduce(freed_by_unwinding, freed_by_unwinding, Op::sum, Mode::async);
      throw std::domain_error("the program's own");
    } catch (const std::domain_error&) {
      other.barrier();
    }
  });
}

TEST(Faults, AnExceptionThatUnwindsPastAnEndedWorkBreaksNothing) {
  run_ranks({2, kForEver}, [](Communicator& comm) {
    expect_error<Mismatch>("collective", [&] {
      const Work earlier = comm.barrier({}, Mode::async);
      comm.rank() == 0 ? static_cast<void>(comm.barrier()) : static_cast<void>(comm.agree(true));
    });
    expect_working(comm);
  });
}

TEST(Faults, ABadPointerOnALinkIsBlamedOnItsOwner) {
  run_processes({2}, [](int rank) {
    setenv("CLOSERANKS_TRANSPORT", "tcp", 1);
    Communicator comm = init({kForEver});
    constexpr std::size_t kBytes = 1 << 20;
    void* memory = mmap(nullptr, kBytes, rank == 0 ? PROT_NONE : PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const Array array(static_cast<std::uint8_t*>(memory), kBytes);
    const auto blamed = expect_error<Error>(rank == 0 ? "Bad address" : "rank 0", [&] {
      rank == 0 ? comm.send(array, 1) : comm.recv(array, 0);
    });
    EXPECT_EQ(blamed, std::vector{0});
  });
}

TEST(Mismatches, ABadArgumentTakesItsTurn) {
  run_ranks({2}, [](Communicator& comm) {
    std::array data{1.0F};
    for (const Mode mode : {Mode::blocking, Mode::async}) {
      const std::string cause = "op 'xor' is not defined on float32";
      if (comm.rank() == 1) {
        expect_error<TypeError>(cause, [&] { comm.all_reduce(data, data, Op::bit_xor, mode); });
      } else {
        EXPECT_EQ(expect_error<Mismatch>(cause, [&] { comm.all_reduce(data, data); }),
                  std::vector{1});
      }
      expect_working(comm);
    }
  });
}

TEST(Faults, ADeathInMidCallIsNamedOnEveryRank) {
  for (const Mode mode : {Mode::blocking, Mode::async}) {
    run_ranks({4, kForEver, {2}}, [&](Communicator& comm) {
      if (comm.rank() == 2)
        std::thread([] { std::this_thread::sleep_for(50ms), raise(SIGKILL); }).detach();
      std::vector<int> data(500'000);
      const auto members = expect_error<RankFailure>("rank 2 died", [&] {
        while (true) comm.all_reduce(data, data, Op::sum, mode).wait();
      });
      EXPECT_EQ(members, std::vector{2});
      expect_error<RankFailure>("broken", [&] { comm.barrier(); });
    });
  }
}

TEST(Faults, AnAbsentRankIsNamedOnEveryRank) {
  run_ranks({3, kForEver}, [](Communicator& comm) {
    Communicator spare = *comm.split(0);
    if (comm.rank() == 0) {
      // Waits for rank 1 to be in the barrier, so that only rank 2 is absent.
      spare.barrier();
      expect_error<Timeout>("waiting for rank 2", [&] { comm.barrier(0.2s); });
    } else if (comm.rank() == 1) {
      const Work waiting = comm.barrier({}, Mode::async);
      spare.barrier();
      expect_error<Timeout>("waiting for rank 2", [&] { waiting.wait(); });
    } else {
      spare.barrier();
    }
    spare.barrier();
    EXPECT_EQ(expect_error<Timeout>("broken", [&] { comm.barrier(); }), std::vector{2});
  });
}

TEST(Faults, ARankThatNeverJoinsIsNamed) {
  run_processes({3}, [](int rank) {
    if (rank == 1) return;
    const Options options{rank == 0 ? Seconds(2s) : kForEver};
    EXPECT_EQ(expect_error<Timeout>("waiting for rank 1", [&] { init(options); }), std::vector{1});
  });
}

TEST(Faults, AnExpiredWaitBreaksNothing) {
  run_ranks({2}, [](Communicator& comm) {
    std::array data{comm.rank() + 1};
    std::array go{0};
    if (comm.rank() == 1) comm.recv(go, 0);
    const Work work = comm.all_reduce(data, data, Op::sum, Mode::async);
    if (comm.rank() == 0) {
      EXPECT_FALSE(work.wait(20ms));
      comm.send(go, 1);
    }
    work.wait();
    EXPECT_EQ(data[0], 3);
  });
}

TEST(Faults, AnInterruptBreaksTheCommunicatorForAll) {
  run_ranks({2, kForEver}, [](Communicator& comm) {
    std::array data{0};
    if (comm.rank() == 1) {
      expect_error<Error>("rank 0 was interrupted", [&] { comm.recv(data, 0); });
      return;
    }
    internal::set_interrupt_check([] { throw std::logic_error("stop"); });
    expect_error<std::logic_error>("stop", [&] { comm.barrier(); });
  });
}

TEST(Faults, ExitingAfterTheLastCallFailsNobody) {
  for (int round = 0; round < 10; ++round) {
    run_ranks({3}, [&](Communicator& comm) {
      std::vector<int> data(round % 2 == 0 ? 1 : 100'000, 1);
      comm.all_reduce(data, data);
      _exit(data == std::vector<int>(data.size(), 3) ? 0 : 1);
    });
  }
}

TEST(Faults, ACallThatHasNoAlgorithmRaisesOnAllRanks) {
  run_processes({2}, [](int /*rank*/) {
    setenv("CLOSERANKS_TRANSPORT", "tcp", 1);
    const auto impl = internal::join_job({});
    expect_error<Error>("no algorithm for a wire format", [&] {
      impl->run({.collective = internal::Collective::barrier, .wire = Wire::int8}, Mode::blocking);
    });
    impl->close();
  });
}

TEST(Faults, AForkedChildIsInertAndHidesNoDeath) {
  run_ranks({2, kForEver, {0}}, [](Communicator& comm) {
    std::array<int, 2> checked{};
    std::array<pid_t, 1> child{};
    ASSERT_EQ(pipe(checked.data()), 0);
    if (comm.rank() == 0 && (child[0] = fork()) == 0) {
      alarm(60);
      expect_error<Error>("forked child", [&] { comm.barrier(); });
      comm.close();
      const bool failed = ::testing::Test::HasFailure();
      if (write(checked[1], &failed, 1) == 1) pause();
      _exit(0);
    }
    bool failed = false;
    ASSERT_TRUE(comm.rank() == 1 || read(checked[0], &failed, 1) == 1);
    ASSERT_FALSE(failed);
    comm.broadcast(child, child, 0);
    if (comm.rank() == 0) raise(SIGKILL);
    expect_error<RankFailure>("rank 0 died", [&] { comm.barrier(); });
    EXPECT_EQ(kill(child[0], SIGKILL), 0) << "the child should have outlived its parent";
  });
}

}  // namespace
}  // namespace closeranks::testing
