// closeranks run -n 2 ./all_reduce

#include <closeranks/closeranks.h>
#include <stdio.h>
#include <stdlib.h>

static void check(closeranks_status status) {
  if (status == CLOSERANKS_OK) return;
  fprintf(stderr, "%s\n", closeranks_error_message());
  exit(1);
}

int main(void) {
  closeranks_comm* comm = NULL;
  check(closeranks_init(NULL, &comm));
  const int rank = closeranks_rank(comm);
  const float share = (float)(rank + 1);
  float values[2] = {share, 10 * share};
  check(closeranks_all_reduce(comm, values, values, 2, CLOSERANKS_FLOAT32, CLOSERANKS_SUM, NULL,
                              NULL));
  printf("rank %d of %d: the sum is %g %g\n", rank, closeranks_size(comm), values[0], values[1]);
  check(closeranks_close(comm));
}
