#include "rendezvous/join/join_requests.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <sstream>
#include <thread>

#include "base/socket/udp.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "ranks.hpp"
#include "rendezvous/join/join_transport.hpp"
#include "rendezvous/join/signing.hpp"

namespace closeranks::testing {
namespace {

using namespace internal;
using Cards = std::set<std::string>;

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

Cards waiting_cards() {
  const auto cards = take_knocks_at_job();
  return {cards.begin(), cards.end()};
}

std::vector<std::string> collected(Porter& porter) {
  std::vector<std::string> sealed;
  porter.collect(sealed);
  return sealed;
}

bool soon(const std::function<bool()>& condition) {
  for (int attempt = 0; attempt < 2000; ++attempt) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return false;
}

TEST(Door, CarriesEachCardOnceAndForgetsThoseWhoLeft) {
  const auto directory = std::filesystem::temp_directory_path() / concat("door-", random_word());
  for (const std::string& store : {std::string(), "file://" + directory.string()}) {
    in_own_process([&] {
      setenv("CLOSERANKS_STORE", store.c_str(), 1);
      EXPECT_EQ(waiting_cards(), Cards());
      std::vector<Knock> knocks;
      Cards expected;
      for (char letter = 0; letter < 30; ++letter) {
        const std::string card(1200, letter);
        knocks.push_back(knock_at_job());
        for (int repeat = 0; repeat < 20; ++repeat) knocks.back()(card);
        expected.insert(card);
      }
      knock_at_job()("gave up");
      setenv("CLOSERANKS_JOB", "another", 1);
      const Knock stranger = knock_at_job();
      stranger("stranger");

      const auto cards = take_knocks_at_job();
      EXPECT_EQ(cards.size(), expected.size());
      EXPECT_EQ(Cards(cards.begin(), cards.end()), expected);
      EXPECT_EQ(waiting_cards(), Cards());
      knocks[0]("again");
      EXPECT_EQ(waiting_cards(), Cards{"again"});
    });
  }
  EXPECT_TRUE(std::filesystem::is_empty(directory));
  std::filesystem::remove_all(directory);
}

TEST(Door, DropsDatagramsThatAreNotKnocksOfTheJob) {
  in_own_process([] {
    const Fd reservation = listen_on_port(0);
    const std::uint16_t port = port_of(reservation);
    setenv("CLOSERANKS_STORE", concat("tcp://127.0.0.1:", port).c_str(), 1);
    EXPECT_EQ(waiting_cards(), Cards());
    const std::string key = job_address_for_newcomer().key;
    const std::string good = seal(key, Errand::knock, "good");
    const std::string longest = seal(key, Errand::knock, std::string(kLongestSealed - 32, 'x'));
    for (const std::string& bytes :
         {std::string(), std::string(100, 'g'), good.substr(0, 31), good + "!", longest + "x",
          seal(key + "x", Errand::knock, "forged"), seal(key, Errand::beacon, "beacon"), good}) {
      send_datagram(IpAddress::parse("127.0.0.1").value_or(IpAddress()), port, bytes);
    }
    Cards cards;
    EXPECT_TRUE(soon([&] { return !(cards = waiting_cards()).empty(); }));
    EXPECT_EQ(cards, Cards{"good"});
  });
}

TEST(Door, IsNotBlockedByAHolderThatNeverAnswers) {
  const Fd reservation = listen_on_port(0);
  const JobAddress job{concat(random_word()),
                       {MeetingPlace::Kind::tcp, "127.0.0.1", port_of(reservation)}};
  for (const auto& [make_porter, make_knocker] :
       {std::pair{&host_porter, &host_knocker}, std::pair{&network_porter, &network_knocker}}) {
    const auto frozen = make_porter(job);
    const auto successor = make_porter(job);
    collected(*frozen);
    collected(*successor);
    const auto knocker = make_knocker(job);
    EXPECT_TRUE(soon([&] {
      knocker->knock("knock");
      const auto sealed = collected(*successor);
      return std::count(sealed.begin(), sealed.end(), "knock") > 0;
    }));
  }
}

TEST(Door, HasOneKeyForMembersAndNewcomers) {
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
    EXPECT_EQ(member(one_host).place.kind, MeetingPlace::Kind::this_host);
    EXPECT_EQ(member(one_host + job).place.kind, MeetingPlace::Kind::tcp);
    EXPECT_EQ(newcomer(one_host + "RANK=0 WORLD_SIZE=2").place.host, "head");
  });
}

TEST(Door, SaysWhatToSetWithoutAJob) {
  in_own_process([] {
    use_variables("");
    expect_error<std::invalid_argument>("set CLOSERANKS_JOB", [] { take_knocks_at_job(); });
    expect_error<std::invalid_argument>("set CLOSERANKS_JOB", [] { knock_at_job(); });
    use_variables("CLOSERANKS_STORE=file:///dev/null/none");
    expect_error<Error>("which CLOSERANKS_STORE names", [] { knock_at_job()("card"); });
  });
}

}  // namespace
}  // namespace closeranks::testing
