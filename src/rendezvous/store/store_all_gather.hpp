#pragma once

#include <string>
#include <vector>

#include "base/waiter.hpp"
#include "rendezvous/store/store.hpp"

namespace closeranks::internal {

/// Leaves this rank's peer info in the store and returns the peer infos of all ranks. `members`
/// holds their ids. Throws Timeout naming those who did not come. Rounds count from 0.
std::vector<std::string> store_all_gather(Store& store, int round, int rank,
                                          const std::vector<int>& members, const std::string& info,
                                          const Waiter& waiter);

}  // namespace closeranks::internal
