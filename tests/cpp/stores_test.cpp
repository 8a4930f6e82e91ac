#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <future>

#include "base/socket/tcp.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "ranks.hpp"
#include "rendezvous/store/directory_store.hpp"
#include "rendezvous/store/job_store.hpp"
#include "rendezvous/store/socket_store.hpp"
#include "rendezvous/store/store_socket.hpp"

namespace closeranks::testing {
namespace {

using namespace internal;

class Stores : public ::testing::Test {
 protected:
  // A socket that is bound but never listens keeps the port from others, yet not from the store.
  Stores() : reservation_(socket(AF_INET, SOCK_STREAM, 0)) {
    const int yes = 1;
    setsockopt(reservation_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    const sockaddr_in any{AF_INET};
    EXPECT_EQ(bind(reservation_.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any), 0);
    port = port_of(reservation_);
  }
  ~Stores() override { std::filesystem::remove_all(directory); }

  void use(const std::string& kind) const {
    if (kind == "tcp") setenv("CLOSERANKS_STORE", concat("tcp://localhost:", port).c_str(), 1);
    if (kind == "directory") setenv("CLOSERANKS_STORE", ("file://" + directory).c_str(), 1);
  }

  Identity over_tcp(int rank, const std::string& job = "secret") const {
    return {rank, 2, job, {RendezvousAddress::Kind::tcp, "127.0.0.1", port}};
  }

  Fd connect_plainly() const {
    return connect_to_store(over_tcp(1).place, Seconds(20), [](auto&, auto&) { return true; });
  }

  bool is_dropped(const Fd& socket) const {
    while (waiter.await(socket.get(), POLLIN)) {
      if (!receive_some(socket)) return true;
    }
    return false;
  }

  std::string await(Store& store, const std::string& key) const {
    while (!store.get(key) && waiter.pause()) {
    }
    return store.get(key).value_or("");
  }

  std::uint16_t port = 0;
  std::string directory = concat(::testing::TempDir(), "closeranks-test-", random_word());
  Waiter waiter{Seconds(20)};

 private:
  Fd reservation_;
};

class EachStore : public Stores, public ::testing::WithParamInterface<std::string> {
 protected:
  void run(const Job& job, const std::function<void(int)>& body) {
    run_processes(job, [&](int rank) {
      use(GetParam());
      body(rank);
    });
    EXPECT_TRUE(!std::filesystem::exists(directory) || std::filesystem::is_empty(directory));
  }
};

INSTANTIATE_TEST_SUITE_P(Stores, EachStore, ::testing::Values("unix", "tcp", "directory"),
                         [](const auto& kind) { return kind.param; });

TEST_P(EachStore, JoinsAgainAndAgain) {
  run({3}, [](int /*rank*/) {
    for (int round = 0; round < 10; ++round) init({Seconds(20)}).barrier();
  });
}

TEST_P(EachStore, CarriesTheLongestValues) {
  run({2}, [&](int rank) {
    JobStore store(identity_from_environment(), Seconds(20));
    const std::string longest(kLongestValue, '\0');
    store.set(concat("long/", rank), longest);
    EXPECT_EQ(await(store, concat("long/", 1 - rank)), longest);
    if (rank == 1) store.set("done", "1");
    await(store, "done");
  });
}

TEST_P(EachStore, Rank0SaysWhoWasAbsent) {
  run({2}, [](int rank) {
    setenv("WORLD_SIZE", "3", 1);
    EXPECT_EQ(expect_error<Timeout>("rank 2", [&] { init({Seconds(rank == 0 ? 1 : 60)}); }),
              std::vector{2});
  });
}

TEST_P(EachStore, NamesAnAbsentRank0) {
  run({1}, [](int /*rank*/) {
    setenv("RANK", "1", 1);
    setenv("WORLD_SIZE", "2", 1);
    EXPECT_EQ(expect_error<Timeout>("rank 0", [] { init({Seconds(0.1)}); }), std::vector{0});
  });
}

TEST_P(EachStore, NoticesThatRank0Left) {
  run({2}, [&](int rank) {
    JobStore store(identity_from_environment(), Seconds(20));
    if (rank == 1) store.set("here", "1");
    await(store, "here");
    while (rank == 1 && !store.lost()) ASSERT_TRUE(waiter.pause());
  });
}

TEST_P(EachStore, RanksMustAgreeOnTheSize) {
  run({2}, [](int rank) {
    setenv("WORLD_SIZE", rank == 0 ? "4" : "6", 1);
    expect_error<Error>("expects 6 ranks, but rank 0 expects 4", [] { init({Seconds(20)}); });
  });
}

TEST_F(Stores, DirectoryIgnoresAndRemovesWhatAKilledJobLeft) {
  const auto meet = [&](int rank, const std::string& word, bool die) {
    JobStore store({rank, 2, "same", {RendezvousAddress::Kind::directory, "", 0, directory}},
                   Seconds(20));
    store.set(concat(rank), word);
    EXPECT_EQ(await(store, concat(1 - rank)), word);
    if (die) raise(SIGKILL);
    store.set(concat("done/", rank), "1");
    if (rank == 0) await(store, "done/1");
  };
  run_processes({2, Seconds(20), {0, 1}}, [&](int rank) { meet(rank, "old", true); });
  EXPECT_FALSE(std::filesystem::is_empty(directory));
  run_processes({2}, [&](int rank) {
    if (rank == 0) usleep(100'000);
    meet(rank, "new", false);
  });
  EXPECT_TRUE(std::filesystem::is_empty(directory));
}

TEST_F(Stores, RetryWaitsForRank0ToOpenANewStore) {
  const std::string job = concat(random_word());
  for (const RendezvousAddress& place : {over_tcp(0).place, RendezvousAddress{}}) {
    const Identity rank0{0, 2, job, place};
    const Identity rank1{1, 2, job, place};
    std::optional<SocketStore> server(std::in_place, rank0, waiter);
    SocketStore(rank1, waiter).set("attempt", "first");
    EXPECT_EQ(await(*server, "attempt"), "first");
    // A busy host may not get as far as an answer in so short a time.
    std::string error;
    while (error.find("still in the attempt") == std::string::npos && waiter.pause()) {
      try {
        const SocketStore retry(rank1, Waiter(Seconds(0.1)));
        FAIL() << "the retry joined the old store";
      } catch (const Timeout& timeout) {
        error = timeout.what();
      }
    }
    EXPECT_NE(error.find("still in the attempt"), std::string::npos) << error;
    server.emplace(rank0, waiter);
    SocketStore retry(rank1, waiter);
    retry.set("attempt", "second");
    EXPECT_EQ(await(*server, "attempt"), "second");
  }
}

TEST_F(Stores, RetryIgnoresTheOldPrefixInADirectory) {
  const RendezvousAddress place{RendezvousAddress::Kind::directory, "", 0, directory};
  const Identity rank0{0, 2, "job", place};
  const Identity rank1{1, 2, "job", place};
  std::optional<DirectoryStore> server(std::in_place, rank0, waiter);
  // Rank 0 looks so seldom that rank 1 comes and goes between two looks.
  const auto serve = [&](const std::function<void()>& client) {
    auto done = std::async(std::launch::async, client);
    while (done.wait_for(Seconds(0.1)) != std::future_status::ready) server->get("attempt");
    done.get();
  };
  serve([&] { DirectoryStore(rank1, waiter).set("attempt", "first"); });
  expect_error<Timeout>(
      "rank 0", [&] { serve([&] { const DirectoryStore retry(rank1, Waiter(Seconds(0.5))); }); });
  server.emplace(rank0, waiter);
  serve([&] { DirectoryStore(rank1, waiter).set("attempt", "second"); });
  EXPECT_EQ(await(*server, "attempt"), "second");
}

TEST_F(Stores, PortIsFreeWhenInitReturns) {
  run_processes({3}, [&](int rank) {
    use("tcp");
    const Communicator comm = init({Seconds(20)});
    EXPECT_TRUE(rank != 2 || listen_on_port(port));
  });
}

TEST_F(Stores, SaysWhereItCouldNotConnectOrListen) {
  expect_error<Timeout>(concat("tried 127.0.0.1:", port, " (Connection refused)"),
                        [&] { const SocketStore store(over_tcp(1), Waiter(Seconds(0.05))); });
  const Fd silent = listen_on_port(port);
  expect_error<Timeout>("did not answer",
                        [&] { const SocketStore store(over_tcp(1), Waiter(Seconds(0.05))); });
  expect_error<Error>("is in use", [&] { const SocketStore store(over_tcp(0), waiter); });
}

TEST_F(Stores, StrangersDoNotDisturbTheJob) {
  SocketStore server(over_tcp(0), waiter);
  server.set("early", "1");
  for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\n\r\n"), std::string(4, '\xff'),
                                   encode({"late", "forged"})}) {
    const Fd stranger = connect_plainly();
    send_all(stranger, bytes, waiter);
    EXPECT_TRUE(is_dropped(stranger));
  }
  expect_error<Error>("CLOSERANKS_JOB",
                      [&] { const SocketStore store(over_tcp(1, "guess"), waiter); });
  std::vector<Fd> silent(kMostUnprovenClients + 1);
  for (Fd& socket : silent) socket = connect_plainly();
  EXPECT_TRUE(is_dropped(silent.front()));

  SocketStore member(over_tcp(1), waiter);
  member.set("late", "2");
  EXPECT_EQ(await(member, "early"), "1");
  EXPECT_EQ(await(server, "late"), "2");
}

TEST(Handshake, HidesTheKeyAndCannotBeReplayed) {
  StoreSession client(StoreSession::Role::client, "secret");
  StoreSession server(StoreSession::Role::server, "secret");
  EntryLog log;
  std::string from_client;
  std::string from_server;
  const auto pass = [&](StoreSession& from, StoreSession& to, std::string& record) {
    const std::string bytes = from.take_reply();
    record += bytes;
    to.hear(bytes, log);
  };
  for (int round = 0; round < 2; ++round) {
    pass(client, server, from_client);
    pass(server, client, from_server);
  }
  EXPECT_TRUE(client.open() && server.open());
  EXPECT_EQ((from_client + from_server).find("secret"), std::string::npos);
  for (const auto role : {StoreSession::Role::client, StoreSession::Role::server}) {
    StoreSession later(role, "secret");
    later.hear(role == StoreSession::Role::server ? from_client : from_server, log);
    EXPECT_TRUE(later.failed());
  }
}

TEST(EntryLog, BoundsItsKeys) {
  EntryLog log;
  std::size_t keys = 0;
  while (keys <= kMostKeys && log.add({std::to_string(keys), ""})) ++keys;
  EXPECT_EQ(keys, kMostKeys);
}

}  // namespace
}  // namespace closeranks::testing
