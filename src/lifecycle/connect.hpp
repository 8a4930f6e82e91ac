#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/settings.hpp"
#include "base/waiter.hpp"
#include "control/group.hpp"
#include "lifecycle/peer_info.hpp"

// From the ranks' cards to the ways of reaching them.
namespace closeranks::internal {

Card own_card(const Settings& settings);
/// This starts the process's network listener.
NetworkCard own_network_card(const Settings& settings);

/// Throws Error that blames `rank`; `why` completes "rank N ...".
[[noreturn]] void throw_unfit(const Roster& roster, int rank, const std::string& why);

/// Whether two processes can share memory.
bool are_neighbours(const Card& first, const Card& second);

/// Fills in the places and ways of a roster that has its rank and members. `network_cards` is
/// called only if some rank is remote. A rank that has died is no error here.
void locate(Roster& roster, const std::vector<Card>& cards,
            const std::function<std::vector<NetworkCard>()>& network_cards,
            const Patience& patience);
void locate(Roster& roster, const std::vector<FullCard>& cards, const Patience& patience);

/// The way to one process, as rank 1 of a roster in which this one is rank 0. Throws
/// closeranks::Error if there is none.
Roster pair_with(const FullCard& mine, const FullCard& other, const Patience& patience);

}  // namespace closeranks::internal
