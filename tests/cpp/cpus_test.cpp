#include "platform/cpus.hpp"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <stdexcept>
#include <string>

#include "base/text.hpp"
#include "platform/cgroup.hpp"

namespace closeranks::internal {
namespace {

namespace fs = std::filesystem;

using Cores = std::vector<Core>;
using Shares = std::vector<CpuShare>;

/// With `smt`, core i has CPUs i and 100 + i.
Cores host(const std::vector<int>& cores_per_node, bool smt = false) {
  Cores cores;
  for (int node = 0, cpu = 0; node < std::ssize(cores_per_node); ++node) {
    for (int core = 0; core < cores_per_node[node]; ++core, ++cpu) {
      cores.push_back({node, smt ? std::vector{cpu, 100 + cpu} : std::vector{cpu}});
    }
  }
  return cores;
}

TEST(ShareCores, KeepsSiblingsTogetherAndCountsPhysicalCores) {
  EXPECT_EQ(share_cores(host({4}, true), 2),
            (Shares{{{0, 1, 100, 101}, 2}, {{2, 3, 102, 103}, 2}}));
}

TEST(ShareCores, KeepsEachRankWithinANode) {
  EXPECT_EQ(share_cores(host({3, 3}), 3), (Shares{{{0, 1}, 2}, {{2}, 1}, {{3, 4, 5}, 3}}));
}

TEST(ShareCores, FollowsInterleavedNodes) {
  const Cores cores{{0, {0}}, {1, {1}}, {0, {2}}, {1, {3}}};
  EXPECT_EQ(share_cores(cores, 2), (Shares{{{0, 2}, 2}, {{1, 3}, 2}}));
}

TEST(ShareCores, DoesNotStarveARankOnASliverOfANode) {
  EXPECT_EQ(share_cores(host({1, 4}), 2), (Shares{{{1, 2}, 2}, {{3, 4}, 2}}));
}

TEST(ShareCores, GivesFewRanksWholeNodes) {
  EXPECT_EQ(share_cores(host({2, 2}), 1), (Shares{{{0, 1, 2, 3}, 4}}));
  EXPECT_EQ(share_cores(host({1, 1, 1, 1}), 2), (Shares{{{0, 1}, 2}, {{2, 3}, 2}}));
}

TEST(ShareCores, SplitsNoMoreCoresThanItMust) {
  EXPECT_EQ(share_cores(host({2}, true), 3), (Shares{{{0}, 1}, {{100}, 1}, {{1, 101}, 1}}));
}

TEST(ShareCores, PinsNobodyWhenRanksOutnumberCpus) {
  EXPECT_EQ(share_cores(host({2}, true), 5), Shares(5));
}

TEST(ShareCores, QuotaLimitsThreadsOnly) {
  EXPECT_EQ(share_cores(host({6}), 2, 5.5), (Shares{{{0, 1, 2}, 2}, {{3, 4, 5}, 2}}));
  EXPECT_EQ(share_cores(host({2}), 1, 0.5), (Shares{{{0, 1}, 1}}));
  EXPECT_EQ(share_cores(host({2}), 1, 64), (Shares{{{0, 1}, 2}}));
}

TEST(ShareCores, RefusesNoRanks) { EXPECT_THROW(share_cores(host({2}), 0), std::invalid_argument); }

TEST(ShareCores, EveryRankGetsCpusOfItsOwn) {
  for (const auto& nodes : std::vector<std::vector<int>>{{7}, {4, 4}, {1, 9, 2}, {3, 3, 3, 3}}) {
    Cores cores = host(nodes, true);
    cores.front().cpus.pop_back();
    for (int ranks = 1; ranks < 2 * std::ssize(cores); ++ranks) {
      SCOPED_TRACE(concat(ranks, " ranks on nodes of ", join(nodes)));
      const auto shares = share_cores(cores, ranks);
      ASSERT_EQ(std::ssize(shares), ranks);
      std::set<int> taken;
      for (const CpuShare& share : shares) {
        EXPECT_GE(share.threads, 1);
        EXPECT_GE(std::ssize(share.cpus), share.threads);
        for (const int cpu : share.cpus) EXPECT_TRUE(taken.insert(cpu).second);
      }
    }
  }
}

TEST(AllowedCpus, IncludeTheCurrentOne) {
  const auto cpus = allowed_cpus();
  EXPECT_EQ(std::count(cpus.begin(), cpus.end(), sched_getcpu()), 1);
}

class FakeHost : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  void write(const fs::path& file, const std::string& text) const {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text << '\n';
  }

  void add_cpu(int cpu, int node, const std::string& siblings) const {
    const fs::path directory = concat("sys/devices/system/cpu/cpu", cpu);
    write(directory / "topology/thread_siblings_list", siblings);
    fs::create_directory(root / directory / concat("node", node));
  }

  void limit_v1(const fs::path& group, const std::string& quota) const {
    write(group / "cpu.cfs_quota_us", quota);
    write(group / "cpu.cfs_period_us", "100000");
  }

  const fs::path root = fs::path(testing::TempDir()) / concat("closeranks-fake-host-", getpid());
};

TEST_F(FakeHost, CoresHoldOnlyAllowedCpus) {
  for (const int cpu : {0, 1}) add_cpu(cpu, 0, "0-1");
  for (const int cpu : {2, 12}) add_cpu(cpu, 10, "2,12");
  EXPECT_EQ(read_cores({1, 2, 12}, root), (Cores{{0, {1}}, {10, {2, 12}}}));
}

TEST_F(FakeHost, MissingFilesMeanPlainCoresAndNoQuota) {
  EXPECT_EQ(read_cores({3, 5}, root), (Cores{{0, {3}}, {0, {5}}}));
  EXPECT_EQ(read_cpu_quota(root), std::nullopt);
}

TEST_F(FakeHost, QuotaV2IsTheTightestOfTheAncestors) {
  write("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
  write("proc/self/cgroup", "0::/pods/pod/job");
  write("sys/fs/cgroup/pods/pod/job/cpu.max", "max 100000");
  write("sys/fs/cgroup/pods/other/cpu.max", "1000 100000");
  EXPECT_EQ(read_cpu_quota(root), std::nullopt);
  write("sys/fs/cgroup/pods/pod/cpu.max", "400000 100000");
  EXPECT_EQ(read_cpu_quota(root), 4.0);
  write("sys/fs/cgroup/pods/cpu.max", "125000 50000");
  EXPECT_EQ(read_cpu_quota(root), 2.5);
}

TEST_F(FakeHost, QuotaV1ComesFromTheCpuController) {
  write("proc/self/mountinfo",
        "31 23 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
        "32 23 0:28 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "33 23 0:29 / /cg/unified rw - cgroup2 cgroup2 rw");
  write("proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/user/job\n0::/");
  limit_v1("cg/cpu,cpuacct/other", "1000");
  limit_v1("cg/cpu,cpuacct/user/job", "-1");
  EXPECT_EQ(read_cpu_quota(root), std::nullopt);
  limit_v1("cg/cpu,cpuacct/user", "300000");
  EXPECT_EQ(read_cpu_quota(root), 3.0);
}

TEST_F(FakeHost, QuotaOfAContainerThatMountsOnlyItsOwnGroup) {
  write("proc/self/mountinfo", "32 23 0:28 /docker/abc /cg/cpu ro - cgroup cgroup rw,cpu");
  limit_v1("cg/cpu", "150000");
  write("proc/self/cgroup", "2:cpu:/docker/abc");
  EXPECT_EQ(read_cpu_quota(root), 1.5);
  write("proc/self/cgroup", "2:cpu:/docker/elsewhere");
  EXPECT_EQ(read_cpu_quota(root), std::nullopt);
}

}  // namespace
}  // namespace closeranks::internal
