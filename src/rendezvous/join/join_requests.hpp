#pragma once

#include <functional>
#include <string>
#include <vector>

namespace closeranks::internal {

/// How a newcomer's peer info gets to the members of a running job. Neither side ever waits, and
/// peer infos may be lost, repeated or stale: a newcomer repeats its request until it is admitted.
using SendJoinRequest = std::function<void(const std::string& info)>;
using TakeJoinRequests = std::function<std::vector<std::string>()>;

/// For the job that the environment describes. Throws std::invalid_argument if it names none.
SendJoinRequest join_request_sender();
/// The peer infos that have come to this host since the last call. The first call opens the join
/// listener, which stays open until stop_join_listener().
std::vector<std::string> take_join_requests();
/// Closes the join listener. The next take_join_requests() opens it again.
void stop_join_listener();

}  // namespace closeranks::internal
