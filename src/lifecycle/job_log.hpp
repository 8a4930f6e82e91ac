#pragma once

#include "runtime/communicator_impl.hpp"

// The lines of CLOSERANKS_LOG=info. Only a job's own communicator is logged, by few of its ranks.
namespace closeranks::internal {

/// Rank 0 describes the job, and each host's first rank what it has chosen and why.
void log_start(const CommunicatorImpl& impl);
/// The new rank 0 lists the members, and who has left or joined in the call `during`, and why.
void log_new_epoch(const Group& group, CommunicatorImpl* predecessor, const char* during);

}  // namespace closeranks::internal
