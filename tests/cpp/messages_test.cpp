#include <unistd.h>

#include <array>
#include <numeric>
#include <vector>

#include "ranks.hpp"

namespace closeranks::testing {
namespace {

std::vector<int> message(int first, std::size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

void send_message(Communicator& comm, int first, std::size_t count, std::int64_t tag) {
  const auto values = message(first, count);
  comm.send(values, 1 - comm.rank(), tag);
}

TEST(Messages, GoRoundARingAtEverySize) {
  run_ranks({3}, [](Communicator& comm) {
    const int previous = (comm.rank() + 2) % 3;
    for (const std::size_t count : {0, 1, 4096, 4097, 70'000, 1'000'003}) {
      const auto sent = message(comm.rank() << 24, count);
      std::vector<int> received(count);
      const Work sending = comm.send(sent, (comm.rank() + 1) % 3, 7, Mode::async);
      EXPECT_EQ(comm.recv(received, any_source, 7).source(), previous);
      sending.wait();
      EXPECT_EQ(received, message(previous << 24, count));
    }
  });
}

TEST(Messages, AreMatchedByTagInAnyOrder) {
  run_ranks({2}, [](Communicator& comm) {
    const auto count_for = [](int tag) -> std::size_t { return tag % 2 == 0 ? 3 : 90'000; };
    std::vector<std::vector<int>> buffers(6);
    for (int tag = 0; tag < 6; ++tag) buffers[tag] = message(tag * 100'000, count_for(tag));
    if (comm.rank() == 0) {
      for (int tag = 0; tag < 6; ++tag) comm.send(buffers[tag], 1, tag, Mode::async);
      return comm.close();
    }
    for (int tag = 5; tag >= 0; --tag) {
      std::vector<int> received(count_for(tag));
      comm.recv(received, 0, tag);
      EXPECT_EQ(received, buffers[tag]);
    }
  });
}

TEST(Messages, FromAnySourceAndFromOneAreMatchedInTheOrderOfPosting) {
  run_ranks({2}, [](Communicator& comm) {
    std::array<std::array<int, 1>, 4> received{};
    std::vector<Work> works;
    for (int index = 0; comm.rank() == 0 && index < 4; ++index) {
      works.push_back(comm.recv(received[index], index % 2 == 0 ? 1 : any_source, 5, Mode::async));
    }
    comm.barrier();
    for (int index = 0; comm.rank() == 1 && index < 4; ++index) send_message(comm, index, 1, 5);
    for (std::size_t index = 0; index < works.size(); ++index) {
      works[index].wait();
      EXPECT_EQ(received[index][0], index);
    }
  });
}

constexpr std::size_t kEagerCount = 4096;
constexpr int kEagerMessagesInLimit = (64 << 20) / (kEagerCount * sizeof(int) + 256);

TEST(Messages, ThatNobodyReceivesHoldBackTheirSenderAtTheLimit) {
  run_ranks({2}, [](Communicator& comm) {
    std::vector<int> data(kEagerCount);
    if (comm.rank() == 0) {
      // With a receive posted for another tag, this rank takes in all that comes.
      comm.recv(Array(data.data(), 1), 1, 2);
      for (int number = 0; number <= kEagerMessagesInLimit; ++number) {
        comm.recv(data, 1, 1);
        ASSERT_EQ(data, message(number, kEagerCount));
      }
      return;
    }
    for (int number = 0; number < kEagerMessagesInLimit; ++number)
      send_message(comm, number, kEagerCount, 1);
    data = message(kEagerMessagesInLimit, kEagerCount);
    const Work held = comm.send(data, 0, 1, Mode::async);
    EXPECT_FALSE(held.wait(Seconds(0.05)));
    send_message(comm, 0, 1, 2);
    held.wait();
  });
}

TEST(Messages, ThatAreReceivedNeverUseUpTheLimit) {
  run_ranks({2}, [](Communicator& comm) {
    std::vector<int> data(kEagerCount);
    for (int number = 0; number < kEagerMessagesInLimit + 100; ++number) {
      // A send that waited for its receive would deadlock here.
      if (comm.rank() == 0) comm.send(data, 1);
      comm.barrier();
      if (comm.rank() == 1) comm.recv(data, 0);
    }
  });
}

TEST(Messages, ThatClosingRanksWillNeverMatchAreCancelled) {
  run_ranks({3, std::chrono::hours(1)}, [](Communicator& comm) {
    const auto large = message(0, 100'000);
    const int next = (comm.rank() + 1) % 3;
    const Work sending = comm.send(large, next, 0, Mode::async);
    comm.barrier();
    comm.close();
    expect_error<RankFailure>("closed the communicator", [&] { sending.wait(); });
  });
}

TEST(Messages, KeepTheirOrderWhenBothSidesFloodTheRing) {
  run_ranks({2}, [](Communicator& comm) {
    constexpr int kMessages = 300;
    const int other = 1 - comm.rank();
    for (int index = 0; index < kMessages; ++index) {
      const auto sent = message(index, 1000 + index);
      comm.send(sent, other);
    }
    for (int index = 0; index < kMessages; ++index) {
      std::vector<int> received(1000 + index);
      comm.recv(received, other);
      ASSERT_EQ(received, message(index, 1000 + index));
    }
  });
}

TEST(Messages, OutliveTheirSender) {
  run_ranks({2}, [](Communicator& comm) {
    const auto sent = message(5, 100);
    if (comm.rank() == 0) {
      comm.send(sent, 1);
      _exit(0);
    }
    usleep(100'000);
    std::vector<int> received(100);
    comm.recv(received, 0);
    EXPECT_EQ(received, sent);
    EXPECT_EQ(expect_error<RankFailure>("rank 0 died", [&] { comm.recv(received, 0); }),
              std::vector{0});
  });
}

TEST(Messages, OfTheWrongSizeChangeNothing) {
  run_ranks({2}, [](Communicator& comm) {
    const std::string text = "rank 0 sent 50000 of int32, but rank 1 expected 50001 of int32";
    auto data = message(comm.rank(), 50'000 + comm.rank());
    expect_error<Mismatch>(text,
                           [&] { comm.rank() == 0 ? comm.send(data, 1) : comm.recv(data, 0); });
    EXPECT_EQ(data, message(comm.rank(), data.size()));
    comm.barrier();
  });
}

TEST(Messages, CloseCancelsAReceive) {
  run_ranks({1}, [](Communicator& comm) {
    std::array<int, 1> data{};
    const Work receiving = comm.recv(data, any_source, 0, Mode::async);
    comm.close();
    expect_error<Error>("closed", [&] { receiving.wait(); });
    expect_error<Error>("closed", [&] { comm.barrier(); });
  });
}

}  // namespace
}  // namespace closeranks::testing
