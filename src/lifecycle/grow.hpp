#pragma once

#include <memory>
#include <optional>

#include "lifecycle/join_grant.hpp"
#include "rendezvous/join/join_requests.hpp"
#include "runtime/communicator_impl.hpp"

// A newcomer knocks with its card. In grow() every member introduces itself, and if the newcomer
// answers them all, each invites it to the next epoch. So no one member has to stay alive for it.
namespace closeranks::internal {

/// As Communicator::grow; null if nobody came. Rank 0 asks `lobby`, if that is given; else each
/// machine's first rank looks at the job's door.
std::shared_ptr<Engine> grow(Engine& old, int count, std::optional<Seconds> timeout,
                             const TakeKnocks& lobby);

/// Forms the epoch. If that fails, the others learn that this rank has departed from it.
std::shared_ptr<Engine> take_up(const Invitation& invitation, std::shared_ptr<Family> family,
                                Seconds timeout, Isa isa, const char* during,
                                Engine* predecessor = nullptr);

/// Unless it is `networked`, only a job that is all on this host can admit it.
std::shared_ptr<Engine> join_as_newcomer(const Knock& knock, bool networked, Seconds timeout);

}  // namespace closeranks::internal
