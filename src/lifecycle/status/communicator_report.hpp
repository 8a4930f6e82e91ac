#pragma once

#include "lifecycle/status/rank_report.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks::internal {

/// Adds a communicator's members, pending calls, fault and last calls. `report.quiet` must be set.
/// If a collective is stuck on other hosts, it asks them who is missing, and waits briefly for
/// that.
void report_on(CommunicatorImpl& impl, RankReport& report);

}  // namespace closeranks::internal
