#include "ranks.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "base/system.hpp"
#include "lifecycle/services.hpp"

namespace closeranks::testing {
namespace {

constexpr unsigned kSecondsPerJob = 100;

[[noreturn]] void be_rank(int rank, int size, const std::string& job,
                          const std::function<void(int)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kSecondsPerJob);
  setenv("RANK", std::to_string(rank).c_str(), 1);
  setenv("WORLD_SIZE", std::to_string(size).c_str(), 1);
  setenv("CLOSERANKS_JOB", job.c_str(), 1);
  try {
    body(rank);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
  }
  // An exit while the threads stop would leave one unjoined, so they stop before it or not at all.
  std::optional<internal::Services> share;
  if (!internal::Services::await_stop(false)) share.emplace();
  // Not _exit: the sanitizers report leaks and races as the process exits.
  std::exit(::testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

void run_processes(const Job& job, const std::function<void(int)>& body) {
  const std::string name = "test job " + std::to_string(internal::random_word());
  std::vector<pid_t> processes;
  std::fflush(nullptr);
  for (int rank = 0; rank < job.size; ++rank) {
    const pid_t process = fork();
    ASSERT_GE(process, 0);
    if (process == 0) be_rank(rank, job.size, name, body);
    processes.push_back(process);
  }
  for (int rank = 0; rank < job.size; ++rank) {
    int status = 0;
    waitpid(processes[rank], &status, 0);
    const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    EXPECT_TRUE(status == 0 || (killed && job.may_die.contains(rank)))
        << "rank " << rank << " of " << job.size << " ended with wait status " << status;
  }
}

void run_ranks(const Job& job, const std::function<void(Communicator&)>& body) {
  run_processes(job, [&](int /*rank*/) {
    Communicator comm = init({job.timeout});
    body(comm);
  });
}

}  // namespace closeranks::testing
