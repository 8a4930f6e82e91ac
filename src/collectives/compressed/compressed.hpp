#pragma once

#include "collectives/context.hpp"
#include "collectives/task.hpp"

namespace closeranks::internal {

/// A call with `wire=`, after its check, on any number of hosts. Unless the call reduces, no rank
/// has a piece of more than `largest` bytes.
Task run_compressed(CollectiveContext& context, std::size_t largest);

}  // namespace closeranks::internal
