#pragma once

#include <closeranks/closeranks.h>

enum { kRanks = 4 };

/// Each of these ends the rank if it does not hold.
#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define SUCCEEDS(call) CHECK((call) == CLOSERANKS_OK)
#define FAILS(call, status, text) CHECK((call) == (status) && message_has(text))

void check(bool holds, const char* condition, const char* file, int line);
bool message_has(const char* text);
bool blames_only(int member);

void test_collectives(closeranks_comm* comm);
void test_uneven_pieces(closeranks_comm* comm);
void test_numbers(closeranks_comm* comm);
void test_messages(closeranks_comm* comm);
void test_split(closeranks_comm* comm);
void test_bad_handles_and_options(void);
void test_bad_arguments(closeranks_comm* comm);
/// Loses ranks 3 and 2, admits a newcomer, and closes `comm`.
void test_recovery(closeranks_comm* comm);
void test_as_newcomer(void);
