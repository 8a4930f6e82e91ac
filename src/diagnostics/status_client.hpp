#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lifecycle/status/rank_report.hpp"

namespace closeranks::internal {

/// A process on this host that uses closeranks, and what it said.
struct Answer {
  std::uint64_t process = 0;
  int pid = 0;
  std::string command;
  std::optional<RankReport> report;
  std::string no_report_reason;  ///< Without a report: why. It completes "rank N ...".
};

struct Answers {
  std::vector<Answer> own;
  int of_other_users = 0;  ///< Those are not asked.
};

/// Asks this user's processes. With `pids`, only those, their descendants and their peers.
Answers ask_processes(const std::vector<int>& pids);

}  // namespace closeranks::internal
