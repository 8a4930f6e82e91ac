#pragma once

#include "platform/accelerators/discovery.hpp"
#include "platform/accelerators/placement.hpp"
#include "platform/accelerators/variables.hpp"
#include "platform/launchers.hpp"

namespace closeranks::internal {

/// Divides the host's chips among its ranks, and tells each rank's libtpu where the others of the
/// slice are. All that it knows of other hosts comes from `variables`. Throws
/// std::invalid_argument, and then has offered nothing.
void offer_tpu_slice(const Accelerators& tpus, const LocalPlace& place, Origin origin,
                     Variables& variables);

}  // namespace closeranks::internal
