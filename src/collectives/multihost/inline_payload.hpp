#pragma once

#include <vector>

#include "base/serialize.hpp"
#include "collectives/context.hpp"

// A small call's input rides along with its check to every rank, each of which then works out its
// own output. So the call takes no exchange beyond the check.
namespace closeranks::internal {

/// Puts this rank's inline payload in its slot. False if the input is too large to ride.
bool load_inline_payload(CollectiveContext& context);

/// On a leader, after the step: appends the host's inline payloads, reduced as far as it can.
void pack_inline_payloads(CollectiveContext& context, Bytes& blob);

/// Writes the output, from what each leader packed.
void unload_inline_payloads(CollectiveContext& context, const std::vector<ByteSpan>& by_host);

}  // namespace closeranks::internal
