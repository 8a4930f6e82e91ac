#pragma once

#include "collectives/context.hpp"

// The calls with `wire=`, after their check, on any number of hosts.
namespace closeranks::internal::compressed {

Task all_reduce(CollectiveContext& context);
Task reduce_scatter(CollectiveContext& context);
/// Also broadcast. `fan_out` is as for all_gatherv().
Task all_gather(CollectiveContext& context, int fan_out);
Task all_to_all(CollectiveContext& context);

}  // namespace closeranks::internal::compressed
