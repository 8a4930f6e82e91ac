// What the UCX transport promises beyond the contract of Stream.

#include <dlfcn.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "base/system.hpp"
#include "streams.hpp"
#include "transport/ucx/devices.hpp"

namespace closeranks::testing {
namespace {

namespace fs = std::filesystem;
using namespace internal;

TEST(RdmaPorts, AreFoundWhenActive) {
  const fs::path sysfs = fs::temp_directory_path() / std::to_string(random_word());
  const auto add_port = [&](const char* device, const char* port, const char* state) {
    const fs::path folder = sysfs / "class/infiniband" / device / "ports" / port;
    fs::create_directories(folder);
    std::ofstream(folder / "state") << state << "\n";
  };
  EXPECT_TRUE(active_rdma_ports(sysfs).empty());
  add_port("mlx5_0", "1", "1: DOWN");
  add_port("mlx5_1", "1", "5: ACTIVE_DEFER");
  fs::create_directories(sysfs / "class/infiniband/portless");
  EXPECT_TRUE(active_rdma_ports(sysfs).empty());
  add_port("mlx5_0", "2", "4: ACTIVE");
  EXPECT_EQ(active_rdma_ports(sysfs), std::vector<std::string>{"mlx5_0:2"});
  fs::remove_all(sysfs);
}

TEST(RdmaPorts, FollowTheInterfacesThatUcxMayUse) {
  const fs::path sysfs = fs::temp_directory_path() / std::to_string(random_word());
  for (const char* device : {"class/infiniband/mlx5_0", "class/infiniband/mlx5_1",
                             "class/net/bond0/lower_ib1/device/infiniband/mlx5_1"}) {
    fs::create_directories(sysfs / device / "ports/1");
    std::ofstream(sysfs / device / "ports/1/state") << "4: ACTIVE\n";
  }
  const auto ip = [](const char* text) { return IpAddress::parse(text).value_or(IpAddress()); };
  std::vector<Interface> own{{"docker0", ip("172.17.0.1")}, {"bond0", ip("10.0.0.1")}};
  using Names = std::vector<std::string>;
  EXPECT_EQ(ucx_devices(own, {}, sysfs), Names());
  own.push_back({"eth0", ip("10.1.0.1"), {}, true});
  EXPECT_EQ(ucx_devices(own, {}, sysfs), (Names{"eth0", "mlx5_0:1", "mlx5_1:1"}));
  EXPECT_EQ(ucx_devices(own, {"10.0.0.1"}, sysfs), (Names{"bond0", "mlx5_1:1"}));
  fs::remove_all(sysfs);
}

TEST(RdmaPorts, LeaveUcxUnloadedWhenThereAreNone) {
  if (!active_rdma_ports("/sys").empty()) GTEST_SKIP() << "this host has RDMA";
  EXPECT_FALSE(ucx_has_rdma());
  EXPECT_EQ(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), nullptr);
}

TEST(BuildWithoutUcx, SaysHowToGetIt) {
  if (kHasUcx) GTEST_SKIP() << "this build has UCX";
  expect_error<Error>("libucx-dev", start_ucx);
}

class Ucx : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!kHasUcx) GTEST_SKIP() << "this build has no UCX";
  }

  static void run(int size, const std::function<void(int)>& body) {
    run_processes({size}, [&](int rank) {
      keep_ucx_on_loopback();
      body(rank);
    });
  }
};

std::vector<sighandler_t> signal_handlers() {
  std::vector<sighandler_t> handlers;
  for (int number = 1; number <= SIGSYS; ++number) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

/// UCX hooks a function by overwriting its first instructions.
std::string start_of_munmap() {
  return {static_cast<const char*>(dlsym(dlopen("libc.so.6", RTLD_LAZY), "munmap")), 16};
}

TEST_F(Ucx, LeavesSignalsMemoryAndEnvironmentAlone) {
  run(1, [](int /*rank*/) {
    const auto handlers = signal_handlers();
    const std::string code = start_of_munmap();
    start_ucx();
    EXPECT_EQ(signal_handlers(), handlers);
    EXPECT_EQ(start_of_munmap(), code);
    EXPECT_EQ(std::getenv("UCX_MEM_EVENTS"), nullptr);
  });
}

TEST_F(Ucx, GetsTheSignalThatTheUserGivesIt) {
  run(1, [](int /*rank*/) {
    setenv("UCX_DEBUG_SIGNO", "SIGHUP", 1);
    const auto handlers = signal_handlers();
    start_ucx();
    EXPECT_NE(signal_handlers(), handlers);
  });
}

TEST_F(Ucx, KnowsItsDevices) {
  run(1, [](int /*rank*/) {
    EXPECT_TRUE(ucx_drives("lo"));
    EXPECT_FALSE(ucx_drives("mlx5_0:1"));
  });
}

TEST_F(Ucx, SaysWhyItCannotStart) {
  run(1, [](int /*rank*/) {
    setenv("UCX_NET_DEVICES", "missing", 1);
    expect_error<Error>("UCX could not", start_ucx);
    EXPECT_FALSE(ucx_drives("lo"));
  });
}

TEST_F(Ucx, IsUndisturbedByAForkedChild) {
  const TestListener point;
  run(2, [&](int rank) {
    start_ucx();
    auto traffic = std::make_unique<Traffic>(make_ucx_stream(point.connect(rank)));
    traffic->reach(100'000, 100'000);
    run_processes({1}, [&](int /*rank*/) {
      traffic.reset();
      expect_error<Error>("forked", start_ucx);
#ifdef __SANITIZE_ADDRESS__
      _exit(HasFailure() ? 1 : 0);  // What only the parent's threads point to looks like a leak.
#endif
    });
    traffic->reach(200'000, 200'000);
    traffic->await_safety();
  });
}

TEST_F(Ucx, EndsAStreamWhosePeerSpeaksSomethingElse) {
  const TestListener point;
  run(2, [&](int rank) {
    if (rank == 1) {
      const std::unique_ptr<Stream> plain = make_tcp_stream(point.connect(rank));
      std::string text(64, 'x');
      const std::array<iovec, 1> parts{{{text.data(), text.size()}}};
      plain->write(parts);
      while (plain->read(parts) > 0 || !plain->ended()) sleep_on(*plain, false);
      return;
    }
    start_ucx();
    Traffic traffic(make_ucx_stream(point.connect(rank)));
    traffic.read_to_end();
    EXPECT_EQ(traffic.received(), 0U);
  });
}

}  // namespace
}  // namespace closeranks::testing
