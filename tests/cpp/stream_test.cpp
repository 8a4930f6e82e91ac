// The contract of Stream, for every transport that offers one.

#include <sys/syscall.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "streams.hpp"
#include "transport/net/tls_stream.hpp"

namespace closeranks::testing {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMiB = std::size_t{1} << 20;

class StreamContract : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "ucx" && !kHasUcx) GTEST_SKIP() << "this build has no UCX";
  }

  static Traffic open(const TestListener& point, int rank, unsigned seed) {
    if (GetParam() == "tcp") return Traffic(internal::make_tcp_stream(point.connect(rank)), seed);
    if (GetParam() == "tls") {
      using Role = internal::TlsSession::Role;
      return Traffic(internal::make_tls_stream(internal::make_tcp_stream(point.connect(rank)),
                                               rank == 0 ? Role::server : Role::client, {1}),
                     seed);
    }
    keep_ucx_on_loopback();
    internal::start_ucx();
    return Traffic(internal::make_ucx_stream(point.connect(rank)), seed);
  }

  /// Rank 1 may be killed.
  static void run_pair(const std::function<void(int, Traffic&)>& body, unsigned seed = 0) {
    const TestListener point;
    run_processes({.size = 2, .may_die = {1}}, [&](int rank) {
      Traffic traffic = open(point, rank, 2 * seed + rank);
      body(rank, traffic);
    });
  }
};

/// Lets one process wait for another without touching the stream.
class Cue {
 public:
  Cue() { EXPECT_EQ(pipe(ends_.data()), 0); }
  Cue(const Cue&) = delete;
  Cue& operator=(const Cue&) = delete;
  ~Cue() {
    for (const int end : ends_) close(end);
  }

  void give() const { EXPECT_EQ(write(ends_[1], "", 1), 1); }
  void await() const { await_events(ends_[0], POLLIN); }

 private:
  std::array<int, 2> ends_{};
};

/// What _exit does, less the second that ThreadSanitizer would wait.
void exit_at_once() { syscall(SYS_exit_group, 0); }

/// Writes until nothing has been taken for a while.
void fill(Traffic& traffic) {
  for (int refusals = 0; refusals < 30 && traffic.written() < 256 * kMiB;) {
    refusals = traffic.write_some(kMiB) > 0 ? 0 : refusals + 1;
    if (refusals > 0) std::this_thread::sleep_for(1ms);
  }
}

TEST_P(StreamContract, CarriesBothDirectionsAtOnce) {
  for (unsigned seed = 0; seed < 3; ++seed) {
    run_pair(
        [](int /*rank*/, Traffic& traffic) {
          traffic.reach(16 * kMiB, 16 * kMiB);
          traffic.await_safety();
        },
        seed);
  }
}

TEST_P(StreamContract, WakesForEveryMessage) {
  run_pair([](int rank, Traffic& traffic) {
    for (std::size_t round = 1; round <= 1000; ++round) {
      traffic.reach(rank == 0 ? round : round - 1, rank == 0 ? round - 1 : round);
      traffic.reach(round, round);
    }
    traffic.await_safety();
  });
}

TEST_P(StreamContract, StaysQuietWhileNothingHappens) {
  const Cue slept;
  run_pair([&](int rank, Traffic& traffic) {
    traffic.reach(1, 1);
    traffic.await_safety();
    if (rank == 1) return slept.await();
    const std::uint32_t events = traffic.stream().prepare_to_sleep(false);
    pollfd watched{traffic.stream().descriptor(), static_cast<short>(events)};
    const std::clock_t start = std::clock();
    EXPECT_NE(events, 0U);
    EXPECT_EQ(poll(&watched, 1, 100), 0);
    EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 40);
    EXPECT_FALSE(traffic.stream().ended());
    slept.give();
  });
}

TEST_P(StreamContract, HoldsBackAWriterUntilThePeerReads) {
  constexpr std::size_t kBound = 32 * kMiB;
  const Cue full;
  run_pair([&](int rank, Traffic& traffic) {
    traffic.reach(1, 1);
    if (rank == 0) {
      full.await();
      return traffic.reach(1, kBound);
    }
    fill(traffic);
    EXPECT_LT(traffic.written(), kBound);
    full.give();
    traffic.reach(kBound, 1);
    traffic.await_safety();
  });
}

TEST_P(StreamContract, ServesSeveralThreads) {
  const std::array<TestListener, 4> points;
  run_processes({2}, [&](int rank) {
    std::vector<std::jthread> threads;
    threads.reserve(points.size());
    for (unsigned index = 0; index < points.size(); ++index) {
      // Of different lengths, so that some streams close while others are busy.
      threads.emplace_back([index, traffic = open(points[index], rank, index + rank)]() mutable {
        traffic.reach(kMiB << index, kMiB << index);
        traffic.await_safety();
      });
    }
  });
}

TEST_P(StreamContract, ConnectsAgainAfterAStreamHasClosed) {
  const TestListener point;
  run_processes({2}, [&](int rank) {
    for (unsigned round = 0; round < 20; ++round) {
      Traffic traffic = open(point, rank, round);
      if (round % 2 == 1) continue;
      traffic.reach(1000, 1000);
      traffic.await_safety();
      if (rank == 0) traffic.read_to_end();
    }
  });
}

TEST_P(StreamContract, LosesNothingToAnImmediateExit) {
  constexpr std::array<std::size_t, 6> kSizes{1, 100, 9000, 300'000, kMiB, 5 * kMiB + 1};
  for (unsigned round = 0; round < 5 * kSizes.size(); ++round) {
    const std::size_t bytes = kSizes[round % kSizes.size()];
    run_pair(
        [&](int rank, Traffic& traffic) {
          if (rank == 1) {
            traffic.reach(bytes, 0);
            while (traffic.stream().unsent() > 0) std::this_thread::yield();
            exit_at_once();
          }
          // Bytes that the peer never reads turn its hang-up into a reset.
          if (round % 5 < 2) traffic.write_some(1000);
          traffic.read_to_end();
          EXPECT_EQ(traffic.received(), bytes);
        },
        round);
  }
}

TEST_P(StreamContract, KeepsTheLastBytesForALateReader) {
  const Cue leaving;
  run_pair([&](int rank, Traffic& traffic) {
    traffic.reach(1, 1);
    if (rank == 1) {
      traffic.reach(10'000, 1);
      traffic.await_safety();
      leaving.give();
      exit_at_once();
    }
    leaving.await();
    std::this_thread::sleep_for(30ms);
    traffic.write_some(1);
    EXPECT_FALSE(traffic.stream().ended());
    traffic.read_to_end();
    EXPECT_EQ(traffic.received(), 10'000U);
  });
}

TEST_P(StreamContract, EndsQuietlyWhenThePeerIsKilled) {
  ::testing::internal::CaptureStdout();
  ::testing::internal::CaptureStderr();
  for (unsigned round = 0; round < 16; ++round) {
    run_pair(
        [&](int rank, Traffic& traffic) {
          if (rank == 1) {
            const std::size_t bytes = round == 0 ? 0 : std::size_t{128} << round;
            traffic.reach(bytes, bytes);
            if (round > 0) traffic.write_some(kMiB);
            raise(SIGKILL);
          }
          const auto start = std::chrono::steady_clock::now();
          while (!traffic.stream().ended()) {
            const std::size_t moved = traffic.write_some(kMiB) + traffic.read_some(kMiB);
            if (moved == 0) sleep_on(traffic.stream(), true);
          }
          EXPECT_LT(std::chrono::steady_clock::now() - start, 5s);
          EXPECT_EQ(traffic.read_some(1), 0U);
          std::this_thread::sleep_for(5ms);  // Time to complain, for a transport that would.
        },
        round);
  }
  const std::string errors = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(::testing::internal::GetCapturedStdout() + errors, "");
}

TEST_P(StreamContract, OutlivesTheDeathOfAnotherPeer) {
  const std::array<TestListener, 2> points;
  run_processes({.size = 3, .may_die = {1}}, [&](int rank) {
    if (rank != 2) {
      Traffic doomed = open(points[0], rank, rank);
      if (rank == 1) {
        doomed.reach(4 * kMiB, 0);
        raise(SIGKILL);
      }
      doomed.write_some(kMiB);
      doomed.read_to_end();
    }
    Traffic lasting = open(points[1], rank, rank);
    lasting.reach(4 * kMiB, 4 * kMiB);
    lasting.await_safety();
  });
}

INSTANTIATE_TEST_SUITE_P(Transports, StreamContract, ::testing::Values("tcp", "tls", "ucx"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace closeranks::testing
