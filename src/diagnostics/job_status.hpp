#pragma once

#include <string>
#include <vector>

#include "diagnostics/status_client.hpp"

namespace closeranks::internal {

/// Sorts the processes into jobs, and for each says what its ranks do and who holds it up.
std::vector<std::string> describe_jobs(std::vector<Answer> answers, bool with_calls);

}  // namespace closeranks::internal
