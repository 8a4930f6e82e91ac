#include <signal.h>
#include <stdlib.h>

#include "checks.h"

#define REFUSED(call, text) FAILS(call, CLOSERANKS_INVALID_ARGUMENT, text)

void test_bad_handles_and_options(void) {
  closeranks_comm* comm = NULL;
  CHECK(closeranks_error_message()[0] == '\0' && !blames_only(0));
  REFUSED(closeranks_init(NULL, NULL), "comm is NULL");
  REFUSED(closeranks_barrier(NULL, 0, NULL), "comm is NULL");
  REFUSED(closeranks_work_wait(NULL), "work is NULL");
  CHECK(closeranks_rank(NULL) == -1 && closeranks_members(NULL) == NULL);

  closeranks_options options = {0};
  REFUSED(closeranks_init(&options, &comm), "size is 0");
  options = (closeranks_options){.size = sizeof options, .elastic = 7};
  REFUSED(closeranks_init(&options, &comm), "elastic is 7");
  options = (closeranks_options){.size = sizeof options, .timeout = -1};
  REFUSED(closeranks_init(&options, &comm), "timeout is -1");
  setenv("CLOSERANKS_TRANSPORT", "pigeon", 1);
  REFUSED(closeranks_init(NULL, &comm), "CLOSERANKS_TRANSPORT is 'pigeon'");
  unsetenv("CLOSERANKS_TRANSPORT");
  CHECK(comm == NULL);
}

typedef struct {
  const char* cause;
  size_t count;
  closeranks_dtype dtype;
  closeranks_op op;
  const closeranks_call_options* options;
} Mistake;

/// Rank 1 alone has made the mistake, and everyone hears of it.
static void expect_rejection(closeranks_comm* comm, closeranks_status status, const char* cause) {
  const bool mine = closeranks_rank(comm) == 1;
  FAILS(status, mine ? CLOSERANKS_INVALID_ARGUMENT : CLOSERANKS_MISMATCH, cause);
  CHECK(mine || blames_only(1));
}

void test_bad_arguments(closeranks_comm* comm) {
  const closeranks_dtype real = CLOSERANKS_FLOAT32;
  const int64_t splits[kRanks] = {1, -1, 1, 1};
  const size_t size = sizeof(closeranks_call_options);
  struct {
    closeranks_call_options known;
    int64_t later;
  } newer = {{.size = sizeof newer}, 1};
  const Mistake mistakes[] = {
      {"dtype is 19", 1, 19},
      {"op is -1", 1, real, -1},
      {"cannot fit in memory", (size_t)-1, real},
      {"float32", 1, real, CLOSERANKS_BIT_OR},
      {"needs options with a factor", 1, real, CLOSERANKS_PREMUL_SUM},
      {"size is 8", 1, real, 0, &(closeranks_call_options){.size = 8}},
      {"wire is 5", 1, real, 0, &(closeranks_call_options){.size = size, .wire = 5}},
      {"no factor", 1, real, 0, &(closeranks_call_options){.size = size, .factor = 2}},
      {"no input_splits", 1, real, 0, &(closeranks_call_options){size, .input_splits = splits}},
      {"set a field", 1, real, 0, &newer.known},
  };
  const bool errs = closeranks_rank(comm) == 1;
  float data[kRanks] = {5};
  for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; ++i) {
    const Mistake own = errs ? mistakes[i] : (Mistake){"", 1, real};
    expect_rejection(
        comm,
        closeranks_all_reduce(comm, data, data, own.count, own.dtype, own.op, own.options, NULL),
        mistakes[i].cause);
  }
  closeranks_call_options bad = {.size = size, .output_splits = splits};
  expect_rejection(comm, closeranks_all_gather(comm, data, data, 1, real, errs ? &bad : NULL, NULL),
                   "negative");
  bad = (closeranks_call_options){.size = size, .wire = CLOSERANKS_WIRE_E4M3};
  expect_rejection(comm, closeranks_gather(comm, data, data, 1, real, 0, errs ? &bad : NULL, NULL),
                   "no wire");
  expect_rejection(comm,
                   closeranks_broadcast(comm, data, errs ? NULL : data, 1, real, 0, NULL, NULL),
                   "no memory");
  bool flag = false;
  expect_rejection(comm, closeranks_agree(comm, true, errs ? NULL : &flag), "all is NULL");
  closeranks_comm* none = NULL;
  expect_rejection(comm, closeranks_split(comm, 0, 0, errs ? NULL : &none), "part is NULL");
  expect_rejection(comm, closeranks_grow(comm, 0, errs ? NULL : &none), "grown is NULL");
  REFUSED(closeranks_send(comm, data, 1, real, kRanks, 0, NULL), "the destination is 4");
  REFUSED(closeranks_shrink(comm, NULL, 1, &none), "exclude is NULL");

  closeranks_work* work = NULL;
  const closeranks_dtype differing = errs ? CLOSERANKS_BFLOAT16 : CLOSERANKS_UINT16;
  SUCCEEDS(closeranks_all_reduce(comm, data, data, 1, differing, CLOSERANKS_SUM, NULL, &work));
  FAILS(closeranks_work_test(work, 60, &flag), CLOSERANKS_MISMATCH, "rank 1 passed bfloat16");
  CHECK(flag && message_has("passed uint16") && none == NULL);
  closeranks_work_free(work);

  newer.later = 0;
  SUCCEEDS(closeranks_all_reduce(comm, data, data, 1, real, CLOSERANKS_SUM, &newer.known, NULL));
  CHECK(data[0] == 5 * kRanks);
}

static closeranks_comm* shrink(closeranks_comm* comm, const int* exclude, size_t count) {
  closeranks_comm* survivors = NULL;
  SUCCEEDS(closeranks_shrink(comm, exclude, count, &survivors));
  FAILS(closeranks_barrier(comm, 0, NULL), CLOSERANKS_ERROR, "closed");
  SUCCEEDS(closeranks_close(comm));
  return survivors;
}

static void work_with_newcomer(closeranks_comm* comm) {
  int32_t id = closeranks_members(comm)[closeranks_rank(comm)];
  SUCCEEDS(closeranks_all_reduce(comm, &id, &id, 1, CLOSERANKS_INT32, CLOSERANKS_SUM, NULL, NULL));
  CHECK(closeranks_size(comm) == 3 && id == 0 + 1 + kRanks);
  SUCCEEDS(closeranks_close(comm));
}

void test_recovery(closeranks_comm* comm) {
  const int rank = closeranks_rank(comm);
  // Rank 3 dies only when every earlier call has ended everywhere.
  char byte = 0;
  if (rank == 3) {
    for (int from = 0; from < 3; ++from) {
      SUCCEEDS(closeranks_recv(comm, &byte, 1, CLOSERANKS_INT8, from, 0, NULL, NULL));
    }
    raise(SIGKILL);
  }
  SUCCEEDS(closeranks_send(comm, &byte, 1, CLOSERANKS_INT8, 3, 0, NULL));
  CHECK(closeranks_barrier(comm, 0, NULL) == CLOSERANKS_RANK_FAILURE && blames_only(3));
  comm = shrink(comm, NULL, 0);
  CHECK(closeranks_size(comm) == 3);

  closeranks_comm* next = NULL;
  if (rank == 2) {
    // It waits elsewhere until the others' barrier has expired.
    CHECK(closeranks_recv(comm, &byte, 1, CLOSERANKS_INT8, 0, 0, NULL, NULL) != CLOSERANKS_OK);
    CHECK(closeranks_shrink(comm, (const int[]){2}, 1, &next) == CLOSERANKS_EVICTED && !next);
    SUCCEEDS(closeranks_close(comm));
    return;
  }
  CHECK(closeranks_barrier(comm, 0.1, NULL) == CLOSERANKS_TIMEOUT);
  comm = shrink(comm, (const int[]){2}, 1);

  SUCCEEDS(closeranks_grow(comm, 1, &next));
  SUCCEEDS(closeranks_close(comm));
  work_with_newcomer(next);
}

void test_as_newcomer(void) {
  setenv("CLOSERANKS_JOIN", "1", 1);
  closeranks_comm* comm = NULL;
  SUCCEEDS(closeranks_init(NULL, &comm));
  work_with_newcomer(comm);
}
