#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <thread>
#include <vector>

#include "ranks.hpp"

namespace closeranks::testing {
namespace {

using namespace std::chrono_literals;

// Longer than a test may take, so only noticing the fault can end a wait.
constexpr Options kElastic{1h, true};

/// A number that the ranks of a job share outside the library.
class SharedNumber {
 public:
  SharedNumber()
      : number_(
            static_cast<std::atomic<int>*>(mmap(nullptr, sizeof(*number_), PROT_READ | PROT_WRITE,
                                                MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {}
  SharedNumber(const SharedNumber&) = delete;
  SharedNumber& operator=(const SharedNumber&) = delete;
  ~SharedNumber() { munmap(number_, sizeof(*number_)); }

  void set(int number) { *number_ = number; }
  /// Waits until it is set.
  int get() const {
    while (*number_ == 0) std::this_thread::sleep_for(1ms);
    return *number_;
  }

 private:
  std::atomic<int>* number_;
};

void run_elastic(const Job& job, const std::function<void(Communicator&)>& body) {
  run_processes(job, [&](int /*rank*/) {
    Communicator comm = init(kElastic);
    body(comm);
  });
}

std::vector<int> summed_inputs(const std::vector<int>& members, std::size_t count) {
  std::vector<int> sum(count);
  for (const int member : members) {
    for (std::size_t i = 0; i < count; ++i) sum[i] += static_cast<int>(i + 1) << member;
  }
  return sum;
}

std::vector<int> own_input(const Communicator& comm, std::size_t count) {
  return summed_inputs({comm.members()[comm.rank()]}, count);
}

void expect_members(Communicator& comm, const std::vector<int>& members) {
  EXPECT_EQ(comm.members(), members);
  std::vector<int> data = own_input(comm, 1000);
  comm.all_reduce(data, data);
  EXPECT_EQ(data, summed_inputs(members, data.size()));
}

TEST(Recovery, SurvivorsGoOnDownToTheLast) {
  for (const bool elastic : {false, true}) {
    run_processes({4, {}, {0, 2, 3}}, [&](int id) {
      Communicator comm = init({kElastic.timeout, elastic});
      std::vector members{0, 1, 2, 3};
      for (const int victim : {0, 3, 2}) {
        expect_members(comm, members);
        if (id == victim) raise(SIGKILL);
        EXPECT_EQ(expect_error<RankFailure>("died", [&] { comm.barrier(); }), std::vector{victim});
        Communicator survivors = comm.shrink();
        expect_error<Error>("closed", [&] { comm.barrier(); });
        comm = std::move(survivors);
        std::erase(members, victim);
      }
      expect_members(comm, {1});
      EXPECT_EQ(comm.epoch(), 3);
    });
  }
}

TEST(Recovery, CallsInFlightGetOneDecisionAndFailedOnesAreUndone) {
  constexpr std::size_t kCount = 300'000;
  for (const int finished_by_victim : {0, 1, 2}) {
    run_elastic({3, {}, {1}}, [&](Communicator& comm) {
      const std::vector<int> input = own_input(comm, kCount);
      const std::vector<int> sum = summed_inputs(comm.members(), kCount);
      std::vector buffers(5, input);
      std::vector<Work> works;
      comm.barrier();
      // The victim never makes the last call, and dies while the others are under way.
      for (std::size_t i = 0; i < buffers.size() - (comm.rank() == 1 ? 1 : 0); ++i) {
        works.push_back(comm.all_reduce(buffers[i], buffers[i], Op::sum, Mode::async));
      }
      if (comm.rank() == 1) {
        if (finished_by_victim > 0) works[finished_by_victim - 1].wait();
        std::this_thread::sleep_for(300us);
        raise(SIGKILL);
      }
      std::array good{0};
      for (int i = 0; i < std::ssize(works); ++i) {
        try {
          works[i].wait();
          EXPECT_EQ(good[0]++, i);
          EXPECT_TRUE(buffers[i] == sum) << "call " << i;
        } catch (const RankFailure&) {
          EXPECT_TRUE(buffers[i] == input) << "call " << i;
        }
      }
      EXPECT_GE(good[0], finished_by_victim);
      EXPECT_LT(good[0], 5);
      comm = comm.shrink();
      std::array<int, 2> outcomes{};
      comm.all_gather(good, outcomes);
      EXPECT_EQ(outcomes[0], outcomes[1]);
    });
  }
}

TEST(Recovery, AnExcludedRankIsEvicted) {
  SharedNumber entered;
  SharedNumber gone_on;
  SharedNumber evicted;
  run_elastic({3}, [&](Communicator& comm) {
    if (comm.rank() == 0) {
      gone_on.get();
      EXPECT_EQ(expect_error<Evicted>("go on without it", [&] { comm.shrink(); }), std::vector{0});
      expect_error<Evicted>("evicted", [&] { comm.barrier(); });
      return evicted.set(1);
    }
    // Rank 2 is in the barrier before the clock starts, so only rank 0 can be late.
    const auto meet = [&] {
      if (comm.rank() == 1) {
        entered.get();
        comm.barrier(0.2s);
        return;
      }
      const Work waiting = comm.barrier({}, Mode::async);
      entered.set(1);
      waiting.wait();
    };
    comm = comm.shrink(expect_error<Timeout>("waiting for rank 0", meet));
    expect_members(comm, {1, 2});
    gone_on.set(1);
    evicted.get();
  });
}

TEST(Recovery, AFrozenRankIsEvictedAndKeepsItsInput) {
  SharedNumber frozen;
  SharedNumber woken;
  run_processes({3}, [&](int id) {
    setenv("CLOSERANKS_HEARTBEAT", "1", 1);
    Communicator comm = init(kElastic);
    std::vector<int> data = own_input(comm, 100'000);
    comm.barrier();
    if (id == 2) {
      frozen.set(getpid());
      raise(SIGSTOP);
      expect_error<Evicted>("evicted", [&] { comm.all_reduce(data, data); });
      EXPECT_TRUE(data == own_input(comm, data.size()));
      return woken.set(1);
    }
    expect_error<RankFailure>("no sign of life", [&] { comm.all_reduce(data, data); });
    EXPECT_TRUE(data == own_input(comm, data.size()));
    comm = comm.shrink();
    kill(frozen.get(), SIGCONT);
    woken.get();
    expect_members(comm, {0, 1});
  });
}

TEST(Recovery, InterruptFreesAnotherGroupAndAgreeCommits) {
  run_elastic({4, {}, {3}}, [](Communicator& world) {
    Communicator pair = *world.split(world.rank() / 2);
    world.barrier();
    if (world.rank() == 3) raise(SIGKILL);
    // Only rank 2 can notice by itself.
    std::array never_sent{0};
    EXPECT_EQ(expect_error<RankFailure>("died", [&] { pair.recv(never_sent, 1 - pair.rank()); }),
              std::vector{3});
    world.interrupt();
    world = world.shrink();
    EXPECT_TRUE(world.agree(true));
    EXPECT_FALSE(world.agree(world.rank() != 1));
  });
}

TEST(Recovery, TheElasticBarrierMeetsOnlyItsTable) {
  SharedNumber met;
  run_elastic({4, {}, {3}}, [&](Communicator& comm) {
    const std::vector<std::int32_t> table = comm.elastic_info(0, 0, {1, 3});
    EXPECT_EQ(table, (std::vector<std::int32_t>{1, 2, 0, 0, 0, -1, 1, -1, 0, 2, -1, -1}));
    comm.barrier();
    if (comm.rank() == 3) raise(SIGKILL);
    if (comm.rank() == 1) {
      expect_error<std::invalid_argument>("", [&] { comm.elastic_barrier(table); });
      met.get();
    } else {
      comm.elastic_barrier(table);
      comm.elastic_barrier(table, {}, Mode::async).wait();
      met.set(1);
    }
    expect_error<RankFailure>("died", [&] { comm.barrier(); });
    comm = comm.shrink();
    expect_members(comm, {0, 1, 2});
  });
}

TEST(Recovery, ANewcomerReplacesTheFirstRankZero) {
  SharedNumber shrunk;
  run_processes({4, {}, {0}}, [&](int process) {
    setenv("WORLD_SIZE", "3", 1);
    if (process == 3) {
      shrunk.get();
      unsetenv("RANK");
      unsetenv("WORLD_SIZE");
      setenv("CLOSERANKS_JOIN", "1", 1);
    }
    Communicator comm = init(kElastic);
    if (process == 0) raise(SIGKILL);
    if (process != 3) {
      expect_error<RankFailure>("died", [&] { comm.barrier(); });
      comm = comm.shrink();
      EXPECT_FALSE(comm.grow().has_value());
      expect_error<Timeout>("0 of 1 newcomers", [&] { comm.grow(1, 10ms); });
      shrunk.set(1);
      comm = comm.grow(1).value();
    }
    EXPECT_EQ(comm.epoch(), 2);
    expect_members(comm, {1, 2, 3});
  });
}

}  // namespace
}  // namespace closeranks::testing
