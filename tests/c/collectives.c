#include <string.h>

#include "checks.h"

enum { kCount = 3, kAll = kRanks * kCount };

static int32_t value(int rank, int index) { return 1000 * (rank + 1) + index; }
static int32_t sum(int index) { return 10000 + kRanks * index; }

static void fill(int32_t* values, int rank, int count) {
  for (int i = 0; i < count; ++i) values[i] = value(rank, i);
}

/// Waits for an asynchronous call, if it was one.
static void finish(closeranks_status started, closeranks_work** work) {
  SUCCEEDS(started);
  if (work == NULL) return;
  SUCCEEDS(closeranks_work_wait(*work));
  closeranks_work_free(*work);
}

static void run_each(closeranks_comm* comm, int root, closeranks_work** work) {
  const closeranks_dtype type = CLOSERANKS_INT32;
  const int rank = closeranks_rank(comm);
  int32_t in[kAll];
  int32_t out[kAll] = {0};
  fill(in, rank, kAll);
  const int32_t* roots_in = rank == root ? in : NULL;
  int32_t* roots_out = rank == root ? out : NULL;

  finish(closeranks_all_reduce(comm, in, out, kAll, type, CLOSERANKS_SUM, NULL, work), work);
  for (int i = 0; i < kAll; ++i) CHECK(out[i] == sum(i));
  finish(closeranks_reduce(comm, in, roots_out, kAll, type, CLOSERANKS_MAX, root, NULL, work),
         work);
  for (int i = 0; i < kAll; ++i) CHECK(out[i] == (rank == root ? value(kRanks - 1, i) : sum(i)));
  finish(closeranks_all_gather(comm, in, out, kCount, type, NULL, work), work);
  for (int i = 0; i < kAll; ++i) CHECK(out[i] == value(i / kCount, i % kCount));
  finish(closeranks_broadcast(comm, roots_in, out, kAll, type, root, NULL, work), work);
  for (int i = 0; i < kAll; ++i) CHECK(out[i] == value(root, i));
  finish(closeranks_gather(comm, in, roots_out, kCount, type, root, NULL, work), work);
  for (int i = 0; i < kAll && rank == root; ++i) CHECK(out[i] == value(i / kCount, i % kCount));
  finish(closeranks_scatter(comm, roots_in, out, kCount, type, root, NULL, work), work);
  for (int i = 0; i < kCount; ++i) CHECK(out[i] == value(root, rank * kCount + i));
  finish(closeranks_reduce_scatter(comm, in, out, kCount, type, CLOSERANKS_SUM, NULL, work), work);
  for (int i = 0; i < kCount; ++i) CHECK(out[i] == sum(rank * kCount + i));
  finish(closeranks_all_to_all(comm, in, out, kCount, type, NULL, work), work);
  for (int i = 0; i < kAll; ++i) CHECK(out[i] == value(i / kCount, rank * kCount + i % kCount));
  finish(closeranks_barrier(comm, 0, work), work);
}

void test_collectives(closeranks_comm* comm) {
  closeranks_work* work = NULL;
  run_each(comm, 1, NULL);
  run_each(comm, 2, &work);
  bool all = false;
  CHECK(closeranks_agree(comm, true, &all) == CLOSERANKS_OK && all);
  CHECK(closeranks_agree(comm, closeranks_rank(comm) != 2, &all) == CLOSERANKS_OK && !all);
}

void test_uneven_pieces(closeranks_comm* comm) {
  const closeranks_dtype type = CLOSERANKS_INT32;
  const int rank = closeranks_rank(comm);
  const int start = rank * (rank - 1) / 2;
  const int64_t by_rank[kRanks] = {0, 1, 2, 3};
  int32_t in[kAll];
  int32_t out[kAll] = {0};
  fill(in, rank, kAll);

  closeranks_call_options options = {.size = sizeof options, .output_splits = by_rank};
  SUCCEEDS(closeranks_all_gather(comm, in, out, rank, type, &options, NULL));
  const int32_t gathered[] = {2000, 3000, 3001, 4000, 4001, 4002, 0};
  CHECK(memcmp(out, gathered, sizeof gathered) == 0);

  const int64_t own[kRanks] = {rank, rank, rank, rank};
  options.input_splits = by_rank;
  options.output_splits = own;
  SUCCEEDS(closeranks_all_to_all(comm, in, out, 0, type, &options, NULL));
  for (int i = 0; i < kRanks * rank; ++i) CHECK(out[i] == value(i / rank, start + i % rank));

  options.output_splits = NULL;
  SUCCEEDS(closeranks_reduce_scatter(comm, in, out, rank, type, CLOSERANKS_SUM, &options, NULL));
  for (int i = 0; i < rank; ++i) CHECK(out[i] == sum(start + i));
}

void test_numbers(closeranks_comm* comm) {
  const int rank = closeranks_rank(comm);
  const closeranks_op ops[] = {CLOSERANKS_AVG,    CLOSERANKS_PROD,    CLOSERANKS_MIN,
                               CLOSERANKS_MAX,    CLOSERANKS_BIT_AND, CLOSERANKS_BIT_OR,
                               CLOSERANKS_BIT_XOR};
  const int64_t inputs[kRanks] = {3, 5, 7, 17};
  const int64_t results[] = {8, 1785, 3, 17, 1, 23, 16};
  for (size_t i = 0; i < sizeof ops / sizeof *ops; ++i) {
    int64_t number = inputs[rank];
    SUCCEEDS(
        closeranks_all_reduce(comm, &number, &number, 1, CLOSERANKS_INT64, ops[i], NULL, NULL));
    CHECK(number == results[i]);
  }

  closeranks_call_options options = {.size = sizeof options, .factor = rank};
  double weighed = rank + 0.5;
  SUCCEEDS(closeranks_all_reduce(comm, &weighed, &weighed, 1, CLOSERANKS_FLOAT64,
                                 CLOSERANKS_PREMUL_SUM, &options, NULL));
  CHECK(weighed == 1.5 + 2 * 2.5 + 3 * 3.5);

  // The largest value of an int8 block sets its scale, which is 1 here.
  options = (closeranks_call_options){.size = sizeof options, .wire = CLOSERANKS_WIRE_INT8};
  float packed[2] = {127, 3.25F};
  SUCCEEDS(closeranks_broadcast(comm, packed, packed, 2, CLOSERANKS_FLOAT32, 0, &options, NULL));
  CHECK(packed[0] == 127 && packed[1] == 3);
}

void test_messages(closeranks_comm* comm) {
  const closeranks_dtype type = CLOSERANKS_INT32;
  const int rank = closeranks_rank(comm);
  const int next = (rank + 1) % kRanks;
  const int previous = (rank + kRanks - 1) % kRanks;
  const int32_t sent[2] = {value(rank, 0), value(rank, 1)};
  int32_t received[2] = {0};
  closeranks_work* receiving = NULL;
  closeranks_work* sending = NULL;
  bool done = true;
  int sender = -2;

  SUCCEEDS(closeranks_recv(comm, received, 1, type, CLOSERANKS_ANY_SOURCE, 7, NULL, &receiving));
  CHECK(closeranks_work_test(receiving, 0.01, &done) == CLOSERANKS_OK && !done);
  SUCCEEDS(closeranks_barrier(comm, 0, NULL));
  SUCCEEDS(closeranks_send(comm, &sent[1], 1, type, previous, 8, &sending));
  SUCCEEDS(closeranks_send(comm, &sent[0], 1, type, next, 7, NULL));
  SUCCEEDS(closeranks_recv(comm, &received[1], 1, type, CLOSERANKS_ANY_SOURCE, 8, &sender, NULL));
  CHECK(closeranks_work_test(receiving, 60, &done) == CLOSERANKS_OK && done);
  CHECK(closeranks_work_sender(receiving) == previous && received[0] == value(previous, 0));
  CHECK(sender == next && received[1] == value(next, 1));
  closeranks_work_free(receiving);
  finish(CLOSERANKS_OK, &sending);
}

void test_split(closeranks_comm* comm) {
  const int rank = closeranks_rank(comm);
  closeranks_comm* part = comm;
  SUCCEEDS(closeranks_split(comm, rank == 1 ? CLOSERANKS_NO_COLOR : 5, -rank, &part));
  CHECK((part == NULL) == (rank == 1));
  if (part != NULL) {
    const int members[] = {3, 2, 0};
    CHECK(closeranks_size(part) == 3 && members[closeranks_rank(part)] == rank);
    CHECK(memcmp(closeranks_members(part), members, sizeof members) == 0);
    SUCCEEDS(closeranks_barrier(part, 0, NULL));
  }
  SUCCEEDS(closeranks_close(part));
}
