#pragma once

#include "parallel/experts/placement.hpp"

namespace closeranks::internal {

/// Gives every expert its replicas again, with no rank holding two more routed experts than
/// another. Once the shared experts have their ranks, no such placement takes fewer loads. Throws
/// std::invalid_argument if there are too few ranks.
Holders rebalance(const Placement& now, const ExpertCounts& counts, int ranks);

}  // namespace closeranks::internal
