#pragma once

#include "collectives/context.hpp"

// The algorithms for a communicator on one host. The first step of each is also the call's check.
namespace closeranks::internal::shm {

inline Task barrier(CollectiveContext& context) { co_await context.step(); }

/// These two run all_reduce and reduce.
Task reduce_one_shot(CollectiveContext& context);
Task reduce_two_shot(CollectiveContext& context);
Task reduce_scatter(CollectiveContext& context);
/// Also broadcast and gather, in which only the root has an input, or an output.
Task all_gather(CollectiveContext& context);
/// Also scatter, in which only the root has an input.
Task all_to_all(CollectiveContext& context);

}  // namespace closeranks::internal::shm
