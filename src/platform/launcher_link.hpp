#pragma once

#include <vector>

namespace closeranks::internal {

/// Tells `closeranks run` whose loss failed a call, since the order of exits can mislead. This
/// never waits or fails, and does nothing under another launcher.
void tell_launcher_of_loss(const std::vector<int>& members);

/// Tells `closeranks run` that the whole job has agreed to go on without `members`.
void tell_launcher_of_eviction(const std::vector<int>& members);

/// Tells `closeranks run` that this process has joined the job, as `member`.
void tell_launcher_of_admission(int member);

}  // namespace closeranks::internal
