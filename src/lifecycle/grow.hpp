#pragma once

#include <memory>
#include <optional>

#include "lifecycle/join_grant.hpp"
#include "rendezvous/join/join_requests.hpp"
#include "runtime/communicator_impl.hpp"

// A newcomer sends join requests that hold its peer info. In grow() every member introduces itself,
// and if the newcomer answers them all, each sends it the grant for the next epoch. So admitting a
// rank depends on no single member.
namespace closeranks::internal {

/// As Communicator::grow; null if nobody came. Rank 0 reads join requests from `source`, if given;
/// otherwise each machine's first rank reads the job's join listener.
std::shared_ptr<CommunicatorImpl> grow(CommunicatorImpl& old, int count,
                                       std::optional<Seconds> timeout,
                                       const TakeJoinRequests& source);

/// Forms the epoch. If that fails, the others learn that this rank has departed from it.
std::shared_ptr<CommunicatorImpl> accept_grant(const JoinGrant& grant,
                                               std::shared_ptr<CommTree> tree, Seconds timeout,
                                               Isa isa, const char* during,
                                               CommunicatorImpl* predecessor = nullptr);

/// Unless `networked` is set, only a job that is all on this host can admit the process.
std::shared_ptr<CommunicatorImpl> join_as_newcomer(const SendJoinRequest& send_request,
                                                   bool networked, Seconds timeout);

}  // namespace closeranks::internal
