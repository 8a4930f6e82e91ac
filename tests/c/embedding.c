// A host program that forks three ranks, and joins them through an all-gather in shared memory.
// With an argument, each rank gets a network namespace of its own.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checks.h"

enum { kSize = 3, kLongest = 4096, kCount = 100000, kSkipped = 77 };

typedef struct {
  pthread_barrier_t barrier;
  size_t lengths[kSize];
  char slots[kSize][kLongest];
} Shared;

typedef struct {
  Shared* shared;
  int rank;
  bool one_host;
  int calls;
} Context;

static int count_network_sockets(void) {
  int count = 0;
  for (int fd = 3; fd < 1024; ++fd) {
    int domain = 0;
    socklen_t length = sizeof domain;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &length);
    count += domain == AF_INET || domain == AF_INET6;
  }
  return count;
}

static int all_gather(const void* mine, void* all, size_t length, void* opaque) {
  Context* context = opaque;
  Shared* shared = context->shared;
  ++context->calls;
  CHECK(length <= kLongest && (!context->one_host || count_network_sockets() == 0));
  shared->lengths[context->rank] = length;
  memcpy(shared->slots[context->rank], mine, length);
  pthread_barrier_wait(&shared->barrier);
  for (int rank = 0; rank < kSize; ++rank) {
    CHECK(shared->lengths[rank] == length);
    memcpy((char*)all + rank * length, shared->slots[rank], length);
  }
  pthread_barrier_wait(&shared->barrier);
  return 0;
}

/// Writes nothing, and returns the status at `opaque`.
static int only_return(const void* mine, void* all, size_t length, void* opaque) {
  (void)mine, (void)all, (void)length;
  return *(const int*)opaque;
}

static void test_failures(Context* context) {
  closeranks_comm* comm = NULL;
  const int rank = context->rank;
  FAILS(closeranks_init_rank(rank, kSize, NULL, NULL, NULL, &comm), CLOSERANKS_INVALID_ARGUMENT,
        "all_gather is NULL");
  FAILS(closeranks_init_rank(kSize, kSize, all_gather, context, NULL, &comm),
        CLOSERANKS_INVALID_ARGUMENT, "rank is 3");
  FAILS(closeranks_init_rank(rank, kSize, only_return, &(int){5}, NULL, &comm), CLOSERANKS_ERROR,
        "all_gather failed, and returned 5");
  FAILS(closeranks_init_rank(rank, kSize, only_return, &(int){0}, NULL, &comm), CLOSERANKS_ERROR,
        "is not what rank 0 passed");

  if (rank == 1) setenv("CLOSERANKS_TRANSPORT", "pigeon", 1);
  FAILS(closeranks_init_rank(rank, kSize, all_gather, context, NULL, &comm),
        rank == 1 ? CLOSERANKS_INVALID_ARGUMENT : CLOSERANKS_ERROR, "'pigeon'");
  CHECK(comm == NULL && (rank == 1 || blames_only(1)));
  unsetenv("CLOSERANKS_TRANSPORT");
}

static void test_sum(closeranks_comm* comm) {
  static int32_t values[kCount];
  for (int i = 0; i < kCount; ++i) values[i] = i * (closeranks_rank(comm) + 1);
  SUCCEEDS(closeranks_all_reduce(comm, values, values, kCount, CLOSERANKS_INT32, CLOSERANKS_SUM,
                                 NULL, NULL));
  for (int i = 0; i < kCount; ++i) CHECK(values[i] == i * 6);
}

/// Rank 2 aborts a receive that nobody answers, and the others learn of it with no call pending.
static void test_abort(closeranks_comm* comm, Shared* shared) {
  SUCCEEDS(closeranks_async_error(comm));
  pthread_barrier_wait(&shared->barrier);
  if (closeranks_rank(comm) == 2) {
    char byte = 0;
    bool done = false;
    closeranks_work* work = NULL;
    SUCCEEDS(closeranks_recv(comm, &byte, 1, CLOSERANKS_INT8, 0, 0, NULL, &work));
    SUCCEEDS(closeranks_abort(comm));
    FAILS(closeranks_work_test(work, 0, &done), CLOSERANKS_ERROR, "rank 2 aborted");
    CHECK(done);
    closeranks_work_free(work);
  }
  while (closeranks_async_error(comm) == CLOSERANKS_OK) usleep(1000);
  CHECK(message_has("rank 2 aborted the communicator") && blames_only(2));
}

/// Only rank 0 comes to the barrier, and it has shortened its timeout.
static void test_timeout(closeranks_comm* comm, Shared* shared) {
  double timeout = 0;
  SUCCEEDS(closeranks_get_timeout(comm, &timeout));
  CHECK(timeout == 600);
  FAILS(closeranks_set_timeout(comm, -1), CLOSERANKS_INVALID_ARGUMENT, "timeout is -1");
  pthread_barrier_wait(&shared->barrier);
  if (closeranks_rank(comm) == 0) {
    SUCCEEDS(closeranks_set_timeout(comm, 0.125));
    SUCCEEDS(closeranks_get_timeout(comm, &timeout));
    CHECK(timeout == 0.125);
    FAILS(closeranks_barrier(comm, 0, NULL), CLOSERANKS_TIMEOUT, "after 0.125 s");
    CHECK(closeranks_async_error(comm) == CLOSERANKS_TIMEOUT);
  }
  pthread_barrier_wait(&shared->barrier);
}

static void be_rank(Context context) {
  test_failures(&context);
  context.calls = 0;
  closeranks_comm* comm = NULL;
  SUCCEEDS(closeranks_init_rank(context.rank, kSize, all_gather, &context, NULL, &comm));
  CHECK(closeranks_rank(comm) == context.rank && closeranks_size(comm) == kSize);
  test_sum(comm);
  CHECK(context.calls == 2 && (count_network_sockets() == 0) == context.one_host);
  test_abort(comm, context.shared);
  closeranks_comm* next = NULL;
  SUCCEEDS(closeranks_shrink(comm, NULL, 0, &next));
  SUCCEEDS(closeranks_close(comm));
  test_sum(next);
  test_timeout(next, context.shared);
  SUCCEEDS(closeranks_close(next));
}

/// Moves to a new namespace, with a veth pair to the bridge in the parent's.
static void enter_own_namespace(int rank) {
  char command[256];
  const int outer = open("/proc/self/ns/net", O_RDONLY);
  CHECK(unshare(CLONE_NEWNET) == 0);
  const int own = open("/proc/self/ns/net", O_RDONLY);
  snprintf(command, sizeof command,
           "ip link add port%d up master lan type veth peer name eth0 netns /proc/%d/fd/%d", rank,
           getpid(), own);
  CHECK(setns(outer, CLONE_NEWNET) == 0 && system(command) == 0);
  snprintf(command, sizeof command,
           "ip link set lo up && ip address add 10.77.0.%d/24 dev eth0 && ip link set eth0 up && "
           "until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done",
           rank + 1);
  CHECK(setns(own, CLONE_NEWNET) == 0 && system(command) == 0);
}

int main(int argc, char** argv) {
  (void)argv;
  const bool one_host = argc == 1;
  const int failure_to_isolate = getenv("CI") != NULL ? 1 : kSkipped;
  clearenv();
  if (!one_host) {
    setenv("PATH", "/usr/sbin:/usr/bin:/sbin:/bin", 1);
    if (unshare(CLONE_NEWNET) != 0 || system("ip link add lan up type bridge") != 0) {
      fputs("network namespaces need root and iproute2\n", stderr);
      return failure_to_isolate;
    }
  }
  Shared* shared =
      mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &between_processes, kSize);
  for (int rank = 0; rank < kSize; ++rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (!one_host) enter_own_namespace(rank);
    be_rank((Context){shared, rank, one_host});
    return 0;
  }
  for (int rank = 0, status = 0; rank < kSize; ++rank) {
    if (wait(&status) < 0 || status != 0) return 1;
  }
  return 0;
}
