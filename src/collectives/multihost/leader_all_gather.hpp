#pragma once

#include <vector>

#include "base/serialize.hpp"
#include "collectives/context.hpp"

namespace closeranks::internal {

/// What each host contributed to all_gather_by_host(), by host.
struct HostBlobs {
  std::vector<Bytes> storage;
  std::vector<ByteSpan> by_host;
};

/// Gives every rank the `own` blob of every host's leader, in a logarithmic number of exchanges.
/// It leaves nothing in flight. `all` starts empty, and may refer to `own`.
Task all_gather_by_host(CollectiveContext& context, ByteSpan own, HostBlobs& all);

/// A barrier without a check.
Task barrier_across_hosts(CollectiveContext& context);

}  // namespace closeranks::internal
