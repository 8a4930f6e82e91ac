#pragma once

#include <string>
#include <vector>

#include "base/settings.hpp"
#include "control/group.hpp"

// What CLOSERANKS_ENCRYPT asks of init. Ranks leave their addresses in stores that may not be ours,
// so each entry is encrypted by itself, and holds only for its rank and round.
namespace closeranks::internal {

/// Throws std::invalid_argument or closeranks::Error if encryption is asked for and cannot be had.
void check_encryption(const Settings& settings);

/// Both change nothing in a job that is not encrypted.
std::string encrypt_entry(const Settings& settings, int round, int rank, const std::string& text);
/// `entries` is by rank. Throws closeranks::Error that blames a rank with another setting or key.
std::vector<std::string> decrypt_entries(const Settings& settings, int round, const Group& group,
                                         std::vector<std::string> entries);

/// Throws closeranks::Error that blames `rank`, unless it `encrypts` as this rank does.
void compare_encryption(const Group& group, int rank, bool encrypts, bool here);

}  // namespace closeranks::internal
