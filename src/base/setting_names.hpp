#pragma once

#include <string>
#include <vector>

namespace closeranks::internal {

/// Every CLOSERANKS_* variable that has a meaning.
std::vector<std::string> setting_names();

}  // namespace closeranks::internal
