#pragma once

#include <functional>
#include <string>
#include <vector>

namespace closeranks::internal {

/// How a newcomer's peer info gets to the members of a running job. Neither side ever waits, and
/// peer infos may be lost, repeated or stale: a newcomer join requests again until it is let in.
using SendJoinRequest = std::function<void(const std::string& info)>;
using TakeJoinRequests = std::function<std::vector<std::string>()>;

/// For the job that the environment describes. Throws std::invalid_argument if it names none.
SendJoinRequest join_request_sender();
/// The peer infos that have come to this host since the last call. The first call opens the join
/// listener, and this process keeps it for life.
std::vector<std::string> take_join_requests();
/// Stops taking join requests, until the next call of the above.
void stop_join_listener();

}  // namespace closeranks::internal
