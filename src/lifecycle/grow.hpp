#pragma once

#include <memory>
#include <optional>

#include "lifecycle/join_grant.hpp"
#include "rendezvous/join/join_requests.hpp"
#include "runtime/communicator_impl.hpp"

// A newcomer join requests with its peer info. In grow() every member introduces itself, and if the
// newcomer answers them all, each invites it to the next epoch. So no one member has to stay alive
// for it.
namespace closeranks::internal {

/// As Communicator::grow; null if nobody came. Rank 0 asks `lobby`, if that is given; else each
/// machine's first rank looks at the job's join listener.
std::shared_ptr<CommunicatorImpl> grow(CommunicatorImpl& old, int count,
                                       std::optional<Seconds> timeout,
                                       const TakeJoinRequests& lobby);

/// Forms the epoch. If that fails, the others learn that this rank has departed from it.
std::shared_ptr<CommunicatorImpl> accept_grant(const JoinGrant& grant,
                                               std::shared_ptr<CommTree> tree, Seconds timeout,
                                               Isa isa, const char* during,
                                               CommunicatorImpl* predecessor = nullptr);

/// Unless it is `networked`, only a job that is all on this host can admit it.
std::shared_ptr<CommunicatorImpl> join_as_newcomer(const SendJoinRequest& send_request,
                                                   bool networked, Seconds timeout);

}  // namespace closeranks::internal
