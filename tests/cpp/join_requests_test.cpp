#include "rendezvous/join/join_requests.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <sstream>
#include <thread>

#include "base/socket/tcp.hpp"
#include "base/socket/udp.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "ranks.hpp"
#include "rendezvous/join/join_transport.hpp"
#include "rendezvous/join/signing.hpp"

namespace closeranks::testing {
namespace {

using namespace internal;
using Infos = std::set<std::string>;

/// Leaves only `variables`, "NAME=value" separated by spaces.
void use_variables(const std::string& variables) {
  clearenv();
  std::istringstream words("LANG=C " + variables);
  for (std::string word; words >> word;) {
    const auto equals = word.find('=');
    setenv(word.substr(0, equals).c_str(), word.substr(equals + 1).c_str(), 1);
  }
}

void in_own_process(const std::function<void()>& body) {
  run_processes({1}, [&](int /*rank*/) { body(); });
}

Infos waiting_infos() {
  const auto infos = take_join_requests();
  return {infos.begin(), infos.end()};
}

std::vector<std::string> collected(JoinServer& server) {
  std::vector<std::string> signed_bytes;
  server.collect(signed_bytes);
  return signed_bytes;
}

bool soon(const std::function<bool()>& condition) {
  for (int attempt = 0; attempt < 2000; ++attempt) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return false;
}

TEST(JoinRequests, CarriesEachInfoOnceAndForgetsThoseWhoLeft) {
  const auto directory = std::filesystem::temp_directory_path() / concat("join-", random_word());
  for (const std::string& store : {std::string(), "file://" + directory.string()}) {
    in_own_process([&] {
      setenv("CLOSERANKS_STORE", store.c_str(), 1);
      EXPECT_EQ(waiting_infos(), Infos());
      std::vector<SendJoinRequest> requests;
      Infos expected;
      for (char filler = 0; filler < 30; ++filler) {
        const std::string info(1200, filler);
        requests.push_back(join_request_sender());
        for (int repeat = 0; repeat < 20; ++repeat) requests.back()(info);
        expected.insert(info);
      }
      join_request_sender()("gave up");
      setenv("CLOSERANKS_JOB", "another", 1);
      const SendJoinRequest stranger = join_request_sender();
      stranger("stranger");

      const auto infos = take_join_requests();
      EXPECT_EQ(infos.size(), expected.size());
      EXPECT_EQ(Infos(infos.begin(), infos.end()), expected);
      EXPECT_EQ(waiting_infos(), Infos());
      requests[0]("again");
      EXPECT_EQ(waiting_infos(), Infos{"again"});
    });
  }
  EXPECT_TRUE(std::filesystem::is_empty(directory));
  std::filesystem::remove_all(directory);
}

TEST(JoinRequests, DropsDatagramsThatAreNotRequestsOfTheJob) {
  in_own_process([] {
    const Fd reservation = listen_on_port(0);
    const std::uint16_t port = port_of(reservation);
    setenv("CLOSERANKS_STORE", concat("tcp://127.0.0.1:", port).c_str(), 1);
    EXPECT_EQ(waiting_infos(), Infos());
    const std::string key = job_address_for_newcomer().key;
    const std::string good = sign(key, JoinMessage::request, "good");
    const std::string longest =
        sign(key, JoinMessage::request, std::string(kLongestSigned - 32, 'x'));
    for (const std::string& bytes :
         {std::string(), std::string(100, 'g'), good.substr(0, 31), good + "!", longest + "x",
          sign(key + "x", JoinMessage::request, "forged"), sign(key, JoinMessage::beacon, "beacon"),
          good}) {
      send_datagram(IpAddress::parse("127.0.0.1").value_or(IpAddress()), port, bytes);
    }
    Infos infos;
    EXPECT_TRUE(soon([&] { return !(infos = waiting_infos()).empty(); }));
    EXPECT_EQ(infos, Infos{"good"});
  });
}

TEST(JoinRequests, IsNotBlockedByAHolderThatNeverAnswers) {
  const Fd reservation = listen_on_port(0);
  const JobAddress job{concat(random_word()),
                       {RendezvousAddress::Kind::tcp, "127.0.0.1", port_of(reservation)}};
  for (const auto& [make_server, make_client] : {std::pair{&unix_join_server, &unix_join_client},
                                                 std::pair{&udp_join_server, &udp_join_client}}) {
    const auto frozen = make_server(job);
    const auto successor = make_server(job);
    collected(*frozen);
    collected(*successor);
    const auto client = make_client(job);
    EXPECT_TRUE(soon([&] {
      client->send_request("request");
      const auto signed_bytes = collected(*successor);
      return std::count(signed_bytes.begin(), signed_bytes.end(), "request") > 0;
    }));
  }
}

TEST(JoinRequests, HasOneKeyForMembersAndNewcomers) {
  in_own_process([] {
    const auto member = [](const std::string& variables) {
      use_variables("RANK=1 WORLD_SIZE=2 " + variables);
      return job_address_for_member();
    };
    const auto newcomer = [](const std::string& variables) {
      use_variables(variables);
      return job_address_for_newcomer();
    };
    const std::string job = "CLOSERANKS_JOB=s MASTER_PORT=9 ";
    const std::string key = member(job + "TORCHELASTIC_RUN_ID=a TORCHELASTIC_RESTART_COUNT=1").key;
    EXPECT_EQ(newcomer(job).key, key);
    EXPECT_EQ(newcomer(job + "WORLD_SIZE=x MASTER_ADDR=other TORCHELASTIC_RUN_ID=b").key, key);
    EXPECT_NE(newcomer(job + "MASTER_PORT=8").key, key);
    EXPECT_EQ(newcomer("TORCHELASTIC_RUN_ID=a").key, member("TORCHELASTIC_RUN_ID=a").key);
    EXPECT_NE(newcomer("TORCHELASTIC_RUN_ID=b").key, member("TORCHELASTIC_RUN_ID=a").key);
    const std::string store_key = member("CLOSERANKS_STORE=tcp://a:7").key;
    EXPECT_EQ(newcomer("CLOSERANKS_STORE=tcp://b:7").key, store_key);
    EXPECT_NE(newcomer("CLOSERANKS_STORE=tcp://a:8").key, store_key);

    const std::string one_host = "LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=9 ";
    EXPECT_EQ(member(one_host).place.kind, RendezvousAddress::Kind::this_host);
    EXPECT_EQ(member(one_host + job).place.kind, RendezvousAddress::Kind::tcp);
    EXPECT_EQ(newcomer(one_host + "RANK=0 WORLD_SIZE=2").place.host, "head");
  });
}

TEST(JoinRequests, SaysWhatToSetWithoutAJob) {
  in_own_process([] {
    use_variables("");
    expect_error<std::invalid_argument>("set CLOSERANKS_JOB", [] { take_join_requests(); });
    expect_error<std::invalid_argument>("set CLOSERANKS_JOB", [] { join_request_sender(); });
    use_variables("CLOSERANKS_STORE=file:///dev/null/none");
    expect_error<Error>("which CLOSERANKS_STORE names", [] { join_request_sender()("info"); });
  });
}

}  // namespace
}  // namespace closeranks::testing
