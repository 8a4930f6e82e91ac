// The C API, from C, on four forked ranks and a newcomer.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checks.h"

static void set_number(const char* name, int number) {
  char text[16];
  snprintf(text, sizeof text, "%d", number);
  setenv(name, text, 1);
}

static void be_member(int rank) {
  test_bad_handles_and_options();
  const closeranks_options options = {sizeof options, CLOSERANKS_ELASTIC_ON, 60};
  closeranks_comm* comm = NULL;
  SUCCEEDS(closeranks_init(&options, &comm));
  CHECK(closeranks_rank(comm) == rank && closeranks_size(comm) == kRanks);
  test_bad_arguments(comm);
  test_collectives(comm);
  test_uneven_pieces(comm);
  test_numbers(comm);
  test_messages(comm);
  test_split(comm);
  test_recovery(comm);
}

int main(void) {
  set_number("WORLD_SIZE", kRanks);
  set_number("CLOSERANKS_JOB", getpid());
  for (int rank = 0; rank <= kRanks; ++rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    set_number("RANK", rank % kRanks);
    rank < kRanks ? be_member(rank) : test_as_newcomer();
    return 0;
  }
  int succeeded = 0;
  int killed = 0;
  for (int status = 0; wait(&status) > 0;) {
    succeeded += status == 0;
    killed += status == SIGKILL;
    if (status != 0 && status != SIGKILL) return 1;
  }
  return succeeded == kRanks && killed == 1 ? 0 : 1;
}
