#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "closeranks/closeranks.hpp"

namespace closeranks::testing {

struct Job {
  int size;
  Seconds timeout{60};
  std::set<int> may_die;
};

/// Runs `body` in a forked process for each rank, and fails the test if any of them fails.
void run_processes(const Job& job, const std::function<void(int rank)>& body);

/// The same, once each process has joined the job.
void run_ranks(const Job& job, const std::function<void(Communicator&)>& body);

/// Expects `call` to throw a Thrown whose message contains `text`, and returns its members.
template <class Thrown>
std::vector<int> expect_error(const std::string& text, const std::function<void()>& call) {
  try {
    call();
  } catch (const Thrown& error) {
    EXPECT_NE(std::string(error.what()).find(text), std::string::npos) << error.what();
    if constexpr (std::is_base_of_v<Error, Thrown>) return error.members();
    return {};
  }
  ADD_FAILURE() << "nothing was thrown; expected: " << text;
  return {};
}

}  // namespace closeranks::testing
