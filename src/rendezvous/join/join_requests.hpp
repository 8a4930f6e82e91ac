#pragma once

#include <functional>
#include <string>
#include <vector>

namespace closeranks::internal {

/// How a newcomer's card gets to the members of a running job. Neither side ever waits, and cards
/// may be lost, repeated or stale: a newcomer knocks again until it is let in.
using Knock = std::function<void(const std::string& card)>;
using TakeKnocks = std::function<std::vector<std::string>()>;

/// For the job that the environment describes. Throws std::invalid_argument if it names none.
Knock knock_at_job();
/// The cards that have come to this host since the last call. The first call opens the door, and
/// this process keeps it for life.
std::vector<std::string> take_knocks_at_job();
/// Stops taking knocks, until the next call of the above.
void close_door();

}  // namespace closeranks::internal
