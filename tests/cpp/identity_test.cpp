#include "platform/identity.hpp"

#include <array>
#include <cstdlib>
#include <sstream>

#include "base/text.hpp"
#include "platform/launchers.hpp"
#include "platform/slurm.hpp"
#include "ranks.hpp"

namespace closeranks::testing {
namespace {

using internal::concat;

/// Reads the identity from `variables`, "NAME=value" separated by spaces, and from no others.
internal::Identity identity_under(const std::string& variables) {
  clearenv();
  std::istringstream words("LANG=C " + variables);
  for (std::string word; words >> word;) {
    const auto equals = word.find('=');
    setenv(word.substr(0, equals).c_str(), word.substr(equals + 1).c_str(), 1);
  }
  return internal::identity_from_environment();
}

std::string describe(const std::string& variables) {
  const auto [rank, size, job, place] = identity_under(variables);
  const std::array kinds{"here", "tcp ", "directory "};
  return concat(rank, "/", size, " ", kinds.at(static_cast<std::size_t>(place.kind)), place.host,
                place.port == 0 ? "" : concat(" ", place.port), place.directory,
                place.other_hosts.empty() ? "" : " or ", internal::join(place.other_hosts));
}

void in_own_process(const std::function<void()>& body) {
  run_processes({1}, [&](int /*rank*/) { body(); });
}

const std::string kBatch = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NNODES=2 ";
const std::string kSrun = kBatch +
                          "SLURM_STEP_ID=3 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 "
                          "SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=node[07-08] ";
const std::string kHeterogeneous =
    "MASTER_PORT=99 SLURM_HET_SIZE=2 SLURM_JOB_NODELIST_PACK_GROUP_0=node08 ";
const std::string kOpenMpi =
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4 "
    "PMIX_NAMESPACE=prterun-a-1@1 ";
const std::string kHydra = "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALNRANKS=2 ";
const std::string kAlone = "RANK=0 WORLD_SIZE=1 ";
const std::string kRanks = "RANK=3 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=99 ";
const std::string kTorchrun =
    kRanks + "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True ";

TEST(Identity, FollowsTheInnermostLauncher) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "0/1 here"},
      {kBatch, "0/1 here"},
      {kSrun + "SLURM_STEP_ID=4294967290", "0/1 here"},
      {kSrun + "SLURM_STEP_NUM_NODES=1 MASTER_ADDR=head", "5/8 here"},
      {kSrun + "MASTER_PORT=99 WORLD_SIZE=8", "5/8 tcp node07 99"},
      {kSrun + "MASTER_PORT=99 RANK=5 WORLD_SIZE=8", "5/8 tcp node07 99"},
      {kSrun + "MASTER_PORT=99 PMI_RANK=5 PMI_SIZE=8", "5/8 tcp node07 99"},
      {kSrun + "MASTER_PORT=99 MASTER_ADDR=head", "5/8 tcp head 99"},
      {kSrun + "MASTER_PORT=99 SLURM_DISTRIBUTION=arbitrary", "5/8 tcp node07 99 or node08"},
      {kSrun + kHeterogeneous, "5/8 tcp node08 99 or node07"},
      {kSrun + kHeterogeneous + "SLURM_JOB_NODELIST_PACK_GROUP_0=x", "5/8 tcp node07 99 or node08"},
      {kSrun + kHeterogeneous + "SLURM_PROCID=0 SLURMD_NODENAME=node08", "0/8 tcp node08 99"},
      {kSrun + "CLOSERANKS_PORTS=21000-21003", "5/8 tcp node07 21003"},
      {kSrun + kTorchrun, "3/4 tcp head 100"},
      {kTorchrun + "MASTER_PORT=65535", "3/4 tcp head 65534"},
      {kSrun + kOpenMpi, "1/4 here"},
      {kSrun + kHydra + "MASTER_ADDR=head", "2/4 tcp head 29500"},
      {kSrun + kAlone + "TORCHELASTIC_RUN_ID=none", "0/1 here"},
      {kAlone + "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", "0/1 here"},
      {kRanks + "PALS_RANKID=3 PMIX_RANK=3", "3/4 tcp head 99"},
      {kTorchrun + "LOCAL_WORLD_SIZE=4", "3/4 here"},
      {kRanks, "3/4 tcp head 99"},
      {kRanks + "MASTER_ADDR=::1", "3/4 here"},
      {kRanks + "MASTER_ADDR=localhost", "3/4 here"},
      {kRanks + "MASTER_ADDR=127.0.0.1 LOCAL_WORLD_SIZE=2", "3/4 tcp 127.0.0.1 99"},
      {kTorchrun + "CLOSERANKS_STORE=tcp://[fd00::1]:7", "3/4 tcp fd00::1 7"},
      {kOpenMpi + "CLOSERANKS_STORE=tcp://head:7", "1/4 tcp head 7"},
      {kHydra + "CLOSERANKS_STORE=file:///a/b", "2/4 directory /a/b"},
  };
  in_own_process([&] {
    for (const auto& [variables, expected] : cases)
      EXPECT_EQ(describe(variables), expected) << variables;
  });
}

TEST(Identity, ExplainsBadVariables) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {kHydra, "set MASTER_ADDR to rank 0's host, or set CLOSERANKS_STORE"},
      {kOpenMpi + kHydra, "two launchers conflict"},
      {kAlone + kOpenMpi, "conflict: OMPI_COMM_WORLD_SIZE is 4"},
      {kAlone + kHydra, "conflict: PMI_SIZE is 4"},
      {kAlone + kSrun, "conflict: SLURM_STEP_NUM_TASKS is 8"},
      {kSrun + "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", "set OMPI_COMM_WORLD_SIZE has one"},
      {"SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMI_RANK=0 PMI_SIZE=2", "conflict: PMI_SIZE is 2"},
      {"PMI_ID=0 MPI_LOCALNRANKS=2", "MPI_LOCALNRANKS is 2, so this process is one of several"},
      {"PMI_ID=1 MPI_LOCALNRANKS=1", "PMI_ID is 1"},
      {"PMIX_RANK=1", "set RANK and WORLD_SIZE"},
      {"PALS_RANKID=0 PALS_LOCAL_SIZE=2", "PALS_LOCAL_SIZE is 2"},
      {kBatch + "SLURM_PROCID=3", "SLURM_PROCID is 3"},
      {kSrun + "WORLD_SIZE=2", "conflicts with the launcher's 8 ranks"},
      {kSrun + "SLURM_PROCID=8", "SLURM_PROCID is 8, but SLURM_STEP_NUM_TASKS is only 8"},
      {kSrun + "SLURM_STEP_NODELIST=node[1-", "not a list of hosts"},
      {"PMI_SIZE=2", "PMI_RANK is not"},
      {kRanks + "RANK=x", "RANK is 'x'"},
      {kRanks + "WORLD_SIZE=2000000000", "at most"},
      {kRanks + "LOCAL_WORLD_SIZE=5", "LOCAL_WORLD_SIZE is 5"},
      {kRanks + "MASTER_PORT=65536", "not a port"},
      {"CLOSERANKS_STORE=tcp://head", "CLOSERANKS_STORE is"},
      {"CLOSERANKS_STORE=tcp://::1:7", "CLOSERANKS_STORE is"},
      {"CLOSERANKS_STORE=file://relative", "CLOSERANKS_STORE is"},
  };
  in_own_process([&] {
    for (const auto& bad : cases) {
      expect_error<std::invalid_argument>(bad.second, [&] { identity_under(bad.first); });
    }
  });
}

TEST(Identity, StepsShareKeyAndPortOnlyWithThemselves) {
  in_own_process([] {
    const auto step = identity_under(kSrun);
    const auto peer = identity_under(kSrun + "SLURM_PROCID=0");
    const auto next = identity_under(kSrun + "SLURM_STEP_ID=4");
    EXPECT_TRUE(step.job == peer.job && step.place.port == peer.place.port);
    EXPECT_TRUE(step.job != next.job && step.place.port != next.place.port);
    EXPECT_NE(step.job, identity_under(kSrun + "CLOSERANKS_JOB=secret").job);
  });
}

TEST(Identity, CountsTheTasksOfAHostInAHeterogeneousStep) {
  in_own_process([] {
    identity_under(kSrun + "SLURM_STEP_TASKS_PER_NODE=7,1 SLURM_NODEID=1 SLURM_LOCALID=4 " +
                   "SLURM_GTIDS=1,2,3,4,5,6,7");
    const internal::LocalPlace place = internal::read_local_place();
    EXPECT_EQ(std::pair(place.rank, place.size), std::pair(4, 7));
  });
}

TEST(Identity, ExpandsAListOfHosts) {
  const auto hosts = [](const char* list) {
    return internal::join(internal::expand_host_list(list), " ");
  };
  EXPECT_EQ(hosts("node[08-10,7],gpu"), "node08 node09 node10 node7 gpu");
  EXPECT_EQ(hosts("gpu[1-2]x[3-4]-ib"), "gpu1x3-ib gpu1x4-ib gpu2x3-ib gpu2x4-ib");
  EXPECT_EQ(hosts("a-1.site,n[9-11]"), "a-1.site n9 n10 n11");
  for (const char* bad : {"", ",a", "a[", "a[]", "a]", "a[1-]", "a[-1]", "a[1,]", "a[x]", "a[2-1]",
                          "a[0-2147483647]", "a[0-999][0-999]"}) {
    EXPECT_EQ(hosts(bad), "") << bad;
  }
}

}  // namespace
}  // namespace closeranks::testing
