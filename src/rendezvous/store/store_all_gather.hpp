#pragma once

#include <string>
#include <vector>

#include "base/waiter.hpp"
#include "rendezvous/store/store.hpp"

namespace closeranks::internal {

/// Leaves this rank's card in the store and returns the cards of all ranks. `members` holds their
/// ids. Throws Timeout naming those who did not come. Rounds count from 0.
std::vector<std::string> call_the_roll(Store& store, int round, int rank,
                                       const std::vector<int>& members, const std::string& card,
                                       const Patience& patience);

}  // namespace closeranks::internal
