#pragma once

#include "collectives/context.hpp"

namespace closeranks::internal {

/// Tells all ranks how they disagree, and throws Mismatch.
Task report_mismatch(CollectiveContext& context);

}  // namespace closeranks::internal
