// Fails the n-th allocation, mapping, thread or descriptor of one rank of a small job, for each n
// in turn. SHORTAGE_STRIDE=1 tries every allocation; by default only a sample of those is tried.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <numeric>
#include <optional>
#include <thread>

#include "api/internal.hpp"
#include "base/memory_reserve.hpp"
#include "injection.hpp"
#include "ranks.hpp"

namespace closeranks::testing {
namespace {

constexpr int kRanks = 3;
// Beyond the alarm, so that a rank which waits for a timeout fails the test.
constexpr Seconds kTimeout{600};
constexpr unsigned kSecondsPerRun = 30;
constexpr int kMostRetries = 8;

struct Scenario {
  const char* name;
  Shortage shortage;
  std::vector<const char*> causes;  ///< The short rank's first error has one of these.
  const char* transport;
  bool elastic;
  int short_rank;
};

// NOLINTNEXTLINE(readability-identifier-naming)
void PrintTo(const Scenario& scenario, std::ostream* out) {
  *out << scenario.name << '_' << scenario.transport << (scenario.elastic ? "_elastic" : "")
       << "_rank" << scenario.short_rank;
}

void check_sum(Communicator& comm, std::size_t count, Mode mode) {
  std::vector<std::int32_t> values(count);
  std::iota(values.begin(), values.end(), 1000 * comm.rank());
  comm.all_reduce(values, values, Op::sum, mode).wait();
  const int size = comm.size();
  for (std::size_t index = 0; index < count; ++index) {
    ASSERT_EQ(values[index], size * index + 500 * size * (size - 1));
  }
}

void check_ring(Communicator& comm, std::size_t count) {
  std::vector<std::int32_t> sent(count);
  std::vector<std::int32_t> received(count);
  std::iota(sent.begin(), sent.end(), 1000 * comm.rank());
  const int source = (comm.rank() + kRanks - 1) % kRanks;
  const Work sending = comm.send(sent, (comm.rank() + 1) % kRanks, 0, Mode::async);
  comm.recv(received, source);
  sending.wait();
  for (std::size_t index = 0; index < count; ++index)
    ASSERT_EQ(received[index], 1000 * source + index);
}

void run_all_calls(Communicator& comm) {
  check_sum(comm, 3, Mode::blocking);
  check_sum(comm, 20'000, Mode::async);
  check_ring(comm, 3);
  check_ring(comm, 5'000);
  Communicator part = comm.split(0).value();
  check_sum(part, 3, Mode::blocking);
  part.close();
  comm = comm.shrink();
  comm.barrier();
}

/// One rank's way through the job, with a retry after each error.
class Run {
 public:
  Run(const Scenario& scenario, bool is_short, std::atomic<int>& finished)
      : scenario_(scenario), is_short_(is_short), finished_(finished) {}

  void go() {
    std::optional<Communicator> comm;
    while (!attempt([&] { comm = init({kTimeout, scenario_.elastic}); })) {
    }
    while (!attempt([&] {
      run_all_calls(*comm);
      await_others(*comm);
    })) {
      while (!attempt([&] {
        comm->interrupt();
        comm = comm->shrink();
      })) {
      }
    }
    EXPECT_EQ(comm->size(), kRanks);
    comm->close();
  }

 private:
  template <class Step>
  bool attempt(Step&& step) {
    try {
      step();
      return true;
    } catch (const Evicted& error) {
      give_up(error);
    } catch (const Timeout& error) {
      give_up(error);
    } catch (const std::exception& error) {
      end_shortage();
      if (errors_ == 0 && is_short_) {
        const std::string_view text = error.what();
        EXPECT_TRUE(std::ranges::any_of(scenario_.causes, [&](const char* cause) {
          return text.find(cause) != text.npos;
        })) << text;
      }
      if (++errors_ > kMostRetries) give_up(error);
    }
    return false;
  }

  [[noreturn]] static void give_up(const std::exception& error) {
    disarm_shortage();
    ADD_FAILURE() << error.what();
    _exit(1);
  }

  // Without elastic=True a barrier may fail on some ranks only, and those need the rest to retry.
  void await_others(Communicator& comm) {
    const std::array<int, 1> nothing{};
    ++finished_;
    for (int seen = finished_; seen != kRanks; seen = finished_) {
      try {
        comm.send(nothing, comm.rank());
        std::array<int, 1> back{};
        comm.recv(back, comm.rank());
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      } catch (...) {
        seen = finished_;
        while (seen != kRanks && !finished_.compare_exchange_weak(seen, seen - 1)) {
        }
        if (seen != kRanks) throw;
      }
    }
  }

  const Scenario& scenario_;
  const bool is_short_;
  std::atomic<int>& finished_;
  int errors_ = 0;
};

std::size_t entries_in(const char* folder) {
  const std::filesystem::directory_iterator entries(folder);
  return std::distance(begin(entries), end(entries));
}

/// False if the job made fewer than `n` requests.
bool run_with_shortage(const Scenario& scenario, long n) {
  struct Shared {
    std::atomic<int> finished;
    bool began;
  };
  auto* shared = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  run_processes({kRanks}, [&](int rank) {
    alarm(kSecondsPerRun);
    setenv("CLOSERANKS_TRANSPORT", scenario.transport, 1);
    const auto holdings = [] {
      return std::pair(entries_in("/proc/self/fd"), entries_in("/proc/self/task"));
    };
    const auto before = holdings();
    const std::size_t heap_before = live_heap_bytes();
    const bool is_short = rank == scenario.short_rank;
    if (is_short) arm_shortage(scenario.shortage, n);
    Run(scenario, is_short, shared->finished).go();
    // Only the short rank needs the leak checker, which takes longer than the job.
    if (!is_short) _exit(::testing::Test::HasFailure() ? 1 : 0);
    shared->began = disarm_shortage();
    while (holdings() != before) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    // What stays is the empty state of the process's services.
    EXPECT_LT(live_heap_bytes(), heap_before + (16 << 10));
  });
  const bool began = shared->began;
  munmap(shared, sizeof(Shared));
  return began;
}

class RunningShort : public ::testing::TestWithParam<Scenario> {};

TEST_P(RunningShort, NamesTheCauseAndCanBeRetried) {
  const Scenario& scenario = GetParam();
  const char* given = std::getenv("SHORTAGE_STRIDE");
  const long stride = scenario.shortage > Shortage::memory ? 1
                      : given != nullptr                   ? std::atol(given)
                                                           : 61;
  long runs = 0;
  for (long n = 1; run_with_shortage(scenario, n); n += stride, ++runs) {
    ASSERT_FALSE(HasFailure()) << "at n = " << n;
  }
  EXPECT_GT(runs, 2);
  std::cout << runs << " runs\n";
}

// A rejection would replace what the fast path has published, and peers could see either.
TEST(FastPathCall, FinishesOncePublishedThoughNewCallsAreRefused) {
  run_processes({2}, [](int rank) {
    alarm(kSecondsPerRun);
    Communicator comm = init({kTimeout});
    std::vector<std::byte> taken_from_reserve;
    if (rank == 0) {
      const internal::ReserveScope reserve;
      arm_shortage(Shortage::memory, 1);
      taken_from_reserve.resize(1 << 20);
    } else {
      // Rank 0 stops spinning meanwhile, and takes the general path.
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    check_sum(comm, 3, Mode::blocking);
    disarm_shortage();
    comm.close();
  });
}

// The reserve goes with the last close, so a wait for memory after that would never end.
TEST(ClosedCommunicator, NeverWaitsForMemory) {
  using internal::CommHandle;
  const std::vector<std::function<void(const CommHandle&, const Array&)>> calls{
      [](const CommHandle& comm, const Array& /*array*/) { comm.abort("left"); },
      [](const CommHandle& comm, const Array& array) { comm.send(array, 0, 0, Mode::blocking); },
      [](const CommHandle& comm, const Array& array) { comm.recv(array, 0, 0, Mode::blocking); },
      [](const CommHandle& comm, const Array& array) {
        comm.run({internal::Collective::all_reduce, array, array}, Mode::async);
      },
      [](const CommHandle& comm, const Array& array) {
        comm.run_batch({{internal::Collective::all_reduce, array, array}}, Mode::blocking);
      }};
  run_processes({2}, [&](int /*rank*/) {
    alarm(kSecondsPerRun);
    setenv("CLOSERANKS_TRANSPORT", "tcp", 1);
    CommHandle comm = internal::join_job({kTimeout});
    comm.close();
    while (!internal::Services::await_stop(false)) std::this_thread::yield();
    std::array<int, 1> value{};
    const Array array(value);
    for (const auto& call : calls) {
      for (long n = 1, began = 1; began != 0; ++n) {
        arm_shortage(Shortage::memory, n);
        try {
          call(comm, array);
        } catch (const std::exception&) {
          // Either that the communicator is closed, or that memory is short.
        }
        began = disarm_shortage();
      }
    }
    arm_shortage(Shortage::memory, 1);
    comm = {};
    EXPECT_FALSE(disarm_shortage()) << "the destructor allocated";
  });
}

std::vector<Scenario> scenarios() {
  const std::vector<const char*> no_memory{"bad_alloc", "out of memory"};
  const std::vector<Scenario> kinds{
      {"allocation", Shortage::one_allocation, no_memory},
      {"memory", Shortage::memory, no_memory},
      {"mappings", Shortage::address_space, {"Cannot allocate memory"}},
      {"threads", Shortage::threads, {"could not start a thread"}},
      {"descriptors", Shortage::descriptors, {"raise it with ulimit -n"}}};
  // Rank 0 serves the store and makes the shared memory. Only without elastic=True are links made
  // late.
  const std::vector<std::tuple<const char*, bool, int>> jobs{
      {"auto", true, 0}, {"auto", false, 2}, {"tcp", true, 1}, {"tcp", false, 0}};
  std::vector<Scenario> all;
  for (Scenario scenario : kinds) {
    for (const auto& job : jobs) {
      std::tie(scenario.transport, scenario.elastic, scenario.short_rank) = job;
      all.push_back(scenario);
    }
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(Each, RunningShort, ::testing::ValuesIn(scenarios()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace closeranks::testing
