#include <array>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>
#include <vector>

#include "collectives/tuning.hpp"
#include "ranks.hpp"

namespace closeranks::testing {
namespace {

namespace tuning = internal::tuning;

using Values = std::vector<std::int64_t>;

// Either side of: the inline payload, the one-step limit, a slot, and several slots.
constexpr std::array<std::size_t, 9> kCounts{0, 1, 4, 5, 4096, 4097, 16384, 16385, 100'003};

Values values_of(int owner, std::size_t count, int piece = 0) {
  Values values(count);
  std::iota(values.begin(), values.end(), (owner * 64 + piece + 1) * 1'000'000'007LL);
  return values;
}

template <class Piece>
Values chain(int size, Piece&& piece) {
  Values all;
  for (int rank = 0; rank < size; ++rank) {
    for (const std::int64_t value : piece(rank)) all.push_back(value);
  }
  return all;
}

Values sum_of(int size, std::size_t count, int piece = 0) {
  Values sum(count);
  for (int rank = 0; rank < size; ++rank) {
    const Values values = values_of(rank, count, piece);
    for (std::size_t index = 0; index < count; ++index) sum[index] += values[index];
  }
  return sum;
}

class Collectives : public ::testing::TestWithParam<int> {
 protected:
  /// Blocking and asynchronous calls, and the roots, take turns.
  template <class Check>
  static void for_each_count(Check&& check) {
    run_ranks({GetParam()}, [&](Communicator& comm) {
      int turn = 0;
      for (const std::size_t count : kCounts) {
        SCOPED_TRACE(count);
        ++turn;
        check(comm, count, turn % comm.size(), turn % 3 == 0 ? Mode::async : Mode::blocking);
      }
    });
  }
};

TEST_P(Collectives, AllReduceAndReduce) {
  for_each_count([](Communicator& comm, std::size_t count, int root, Mode mode) {
    Values data = values_of(comm.rank(), count);
    Values result(count, -1);
    comm.reduce(data, result, root, Op::sum, mode).wait();
    EXPECT_EQ(result, comm.rank() == root ? sum_of(comm.size(), count) : Values(count, -1));
    EXPECT_EQ(data, values_of(comm.rank(), count));
    comm.all_reduce(data, data, Op::sum, mode).wait();
    EXPECT_EQ(data, sum_of(comm.size(), count));
  });
}

TEST_P(Collectives, Broadcast) {
  for_each_count([](Communicator& comm, std::size_t count, int root, Mode mode) {
    Values data = values_of(comm.rank(), count);
    comm.broadcast(data, data, root, mode).wait();
    EXPECT_EQ(data, values_of(root, count));
  });
}

TEST_P(Collectives, UnevenGathersAndScatters) {
  for_each_count([](Communicator& comm, std::size_t count, int root, Mode mode) {
    Values splits(comm.size());
    for (int rank = 0; rank < comm.size(); ++rank) splits[rank] = count / (rank % 3 + 1);
    const Values own = values_of(comm.rank(), splits[comm.rank()]);
    const Values all = chain(comm.size(), [&](int rank) { return values_of(rank, splits[rank]); });

    Values gathered(all.size());
    comm.all_gather(own, {gathered, 0, splits}, mode).wait();
    EXPECT_EQ(gathered, all);

    gathered.assign(all.size(), 0);
    const bool is_root = comm.rank() == root;
    comm.gather(own, is_root ? Pieces(gathered, 0, splits) : Pieces(), root, mode).wait();
    EXPECT_EQ(gathered, is_root ? all : Values(all.size()));

    Values piece(own.size());
    comm.scatter(is_root ? Pieces(all, 0, splits) : Pieces(), piece, root, mode).wait();
    EXPECT_EQ(piece, own);

    const Values addends =
        chain(comm.size(), [&](int rank) { return values_of(comm.rank(), splits[rank], rank); });
    comm.reduce_scatter({addends, 0, splits}, piece, Op::sum, mode).wait();
    EXPECT_EQ(piece, sum_of(comm.size(), own.size(), comm.rank()));
  });
}

TEST_P(Collectives, UnevenAllToAllOfLists) {
  for_each_count([](Communicator& comm, std::size_t count, int /*root*/, Mode mode) {
    const auto piece = [&](int from, int to) {
      return values_of(from, count / ((from + 2 * to) % 3 + 1), to);
    };
    std::vector<Values> sent;
    std::vector<Values> received;
    for (int other = 0; other < comm.size(); ++other) {
      sent.push_back(piece(comm.rank(), other));
      received.emplace_back(piece(other, comm.rank()).size());
    }
    comm.all_to_all(Pieces::of({sent.begin(), sent.end()}),
                    Pieces::of({received.begin(), received.end()}), mode)
        .wait();
    for (int other = 0; other < comm.size(); ++other) {
      EXPECT_EQ(received[other], piece(other, comm.rank()));
    }
  });
}

TEST_P(Collectives, StridedArraysLeaveTheirNeighboursAlone) {
  for_each_count([](Communicator& comm, std::size_t count, int /*root*/, Mode mode) {
    const Values own = values_of(comm.rank(), count);
    Values table(2 * count, -1);
    for (std::size_t row = 0; row < count; ++row) table[2 * row] = own[row];
    const Array column(table.data(), DType::int64, {{{static_cast<std::int64_t>(count), 16}}});
    comm.all_reduce(column, column, Op::sum, mode).wait();
    Values expected(2 * count, -1);
    const Values sum = sum_of(comm.size(), count);
    for (std::size_t row = 0; row < count; ++row) expected[2 * row] = sum[row];
    EXPECT_EQ(table, expected);
  });
}

TEST_P(Collectives, AnOutputMayOverlapItsInput) {
  for_each_count([](Communicator& comm, std::size_t count, int /*root*/, Mode mode) {
    Values data = values_of(comm.rank(), count + 1);
    comm.all_reduce({data.data(), count}, {data.data() + 1, count}, Op::sum, mode).wait();
    EXPECT_EQ(Values(data.begin() + 1, data.end()), sum_of(comm.size(), count));
  });
}

// Each rank's mode differs, so the fast path meets both itself and the general way.
void check_even_calls(Communicator& comm, std::size_t count, Mode mode, bool in_place) {
  const int me = comm.rank();
  const Values own = values_of(me, count);
  const Values addends = chain(comm.size(), [&](int rank) { return values_of(me, count, rank); });
  Values whole(addends.size());
  Values apart = own;
  const std::span piece(in_place ? whole.data() + me * count : apart.data(), count);

  std::ranges::copy(own, piece.begin());
  comm.all_gather(piece, whole, mode).wait();
  EXPECT_TRUE(whole == chain(comm.size(), [&](int rank) { return values_of(rank, count); }));

  whole = addends;
  comm.reduce_scatter(whole, piece, Op::sum, mode).wait();
  EXPECT_TRUE(std::ranges::equal(piece, sum_of(comm.size(), count, me)));

  whole = addends;
  comm.all_to_all(in_place ? whole : addends, whole, mode).wait();
  EXPECT_TRUE(whole == chain(comm.size(), [&](int rank) { return values_of(rank, count, me); }));

  comm.barrier(std::nullopt, mode).wait();
  std::ranges::copy(own, piece.begin());
  comm.all_reduce(in_place ? Array(piece) : Array(own), piece, Op::sum, mode).wait();
  EXPECT_TRUE(std::ranges::equal(piece, sum_of(comm.size(), count)));

  const int root = static_cast<int>(count % comm.size());
  std::ranges::copy(own, piece.begin());
  comm.broadcast(in_place ? Array(piece) : Array(own), piece, root, mode).wait();
  EXPECT_TRUE(std::ranges::equal(piece, values_of(root, count)));
}

TEST_P(Collectives, EvenCallsInPlaceAndApart) {
  run_ranks({GetParam()}, [](Communicator& comm) {
    for (const std::size_t count : {1, 2, 3, 4, 5, 513, 4096, 4097, 8193, 20'001}) {
      for (int turn = 0; turn < (count < 1000 ? 12 : 3); ++turn) {
        SCOPED_TRACE(::testing::Message() << count << " elements, turn " << turn);
        const bool late = turn % 3 == 2 && comm.rank() == turn % comm.size();
        check_even_calls(comm, count, late ? Mode::async : Mode::blocking, turn % 2 == 0);
      }
    }
  });
}

// The third rank's lanes are wider than the first's, whose own pieces are all alike.
TEST(FastPaths, OnePeerOfAnAllToAllMayHaveLargerPieces) {
  run_ranks({3}, [](Communicator& comm) {
    const auto count = [](int from, int to) { return from == 2 && to == 1 ? 100 : 2; };
    const int me = comm.rank();
    Values sent_splits;
    Values received_splits;
    for (int rank = 0; me != 0 && rank < 3; ++rank) {
      sent_splits.push_back(count(me, rank));
      received_splits.push_back(count(rank, me));
    }
    const Values sent = chain(3, [&](int to) { return values_of(me, count(me, to), to); });
    const Values expected =
        chain(3, [&](int from) { return values_of(from, count(from, me), me); });
    for (int turn = 0; turn < 50; ++turn) {
      Values received(expected.size());
      comm.all_to_all({sent, 0, sent_splits}, {received, 0, received_splits});
      EXPECT_EQ(received, expected);
    }
  });
}

class LargeCalls : public ::testing::TestWithParam<int> {};

// The ranks' threads differ, and only the first rank's decide the size of the slots.
TEST_P(LargeCalls, StreamAndUseSeveralThreads) {
  run_processes({GetParam()}, [](int rank) {
    setenv("CLOSERANKS_THREADS", rank == 1 ? "1" : "3", 1);
    Communicator comm = init();
    const std::size_t count = tuning::kSmallestCallForThreads / sizeof(std::int64_t) + 3;
    check_even_calls(comm, count, Mode::blocking, comm.size() == 3);
    int helpers = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(task.path() / "comm") >> name;
      helpers += name == "cr-copy" ? 1 : 0;
    }
    EXPECT_EQ(helpers, rank == 1 ? 0 : 2);
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, LargeCalls, ::testing::Values(2, 3));
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, ::testing::Values(1, 2, 3, 5));

TEST(Reproducibility, SixRanksSumInTheTreeOrder) {
  run_ranks({6}, [](Communicator& comm) {
    constexpr std::array<float, 6> kTerms{1e8F, 3.0F, -1e8F, 5.0F, 0.25F, 1.0F};
    const float tree =
        ((kTerms[0] + kTerms[1]) + (kTerms[2] + kTerms[3])) + (kTerms[4] + kTerms[5]);
    ASSERT_NE(tree, std::accumulate(kTerms.begin(), kTerms.end(), 0.0F));
    for (const std::size_t count : {1, 200'000}) {
      std::vector<float> data(count, kTerms[comm.rank()]);
      comm.all_reduce(data, data);
      EXPECT_EQ(data, std::vector<float>(count, tree));
    }
  });
}

TEST(Progress, QueuedCallsFinishWithNobodyWaiting) {
  run_ranks({3}, [](Communicator& comm) {
    std::vector<Values> buffers(6);
    std::vector<Work> works;
    for (int index = 0; index < std::ssize(buffers); ++index) {
      buffers[index] = values_of(comm.rank(), 50'000, index);
      works.push_back(comm.all_reduce(buffers[index], buffers[index], Op::sum, Mode::async));
    }
    while (!works.back().done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    for (int index = 0; index < std::ssize(buffers); ++index) {
      EXPECT_EQ(buffers[index], sum_of(3, 50'000, index));
    }
  });
}

TEST(Split, OrdersByKeyAndKeepsMemberIds) {
  run_ranks({5}, [](Communicator& comm) {
    const auto color =
        comm.rank() == 2 ? std::nullopt : std::optional<std::int64_t>(comm.rank() % 2);
    auto half = comm.split(color, -comm.rank());
    ASSERT_EQ(half.has_value(), color.has_value());
    if (!half) return;
    const std::vector<int> expected = *color == 0 ? std::vector{4, 0} : std::vector{3, 1};
    EXPECT_EQ(half->members(), expected);
    const std::array own{comm.rank()};
    std::vector<int> gathered(2);
    half->all_gather(own, gathered);
    EXPECT_EQ(gathered, expected);
  });
}

TEST(Threads, EachUsesItsOwnCommunicatorAtOnce) {
  run_ranks({3}, [](Communicator& comm) {
    std::vector<std::jthread> threads;
    threads.reserve(3);
    for (int index = 0; index < 3; ++index) {
      threads.emplace_back([index, own = std::move(*comm.split(0))]() mutable {
        for (int round = 0; round < 50; ++round) {
          const std::size_t count = kCounts[(round + index) % 7];
          Values data = values_of(own.rank(), count, index);
          own.all_reduce(data, data, Op::sum, round % 2 == 0 ? Mode::async : Mode::blocking).wait();
          EXPECT_EQ(data, sum_of(3, count, index));
        }
      });
    }
  });
}

TEST(Threads, SeveralWaitOnOneCommunicator) {
  run_ranks({2}, [](Communicator& comm) {
    std::vector<std::jthread> threads;
    for (int index = 0; index < 8; ++index) {
      auto data = std::make_shared<Values>(values_of(comm.rank(), 40'000, index));
      threads.emplace_back([=, work = comm.all_reduce(*data, *data, Op::sum, Mode::async)] {
        work.wait();
        EXPECT_EQ(*data, sum_of(2, 40'000, index));
      });
    }
  });
}

}  // namespace
}  // namespace closeranks::testing
