#include "checks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void check(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  const char* rank = getenv("RANK");
  fprintf(stderr, "%s:%d: on rank %s, not %s\nThe last error: %s\n", file, line, rank ? rank : "?",
          condition, closeranks_error_message());
  _Exit(1);
}

bool message_has(const char* text) { return strstr(closeranks_error_message(), text) != NULL; }

bool blames_only(int member) {
  size_t count = 0;
  const int* members = closeranks_error_members(&count);
  return count == 1 && members[0] == member;
}
