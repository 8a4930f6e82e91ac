#pragma once

#include <vector>

#include "base/serialize.hpp"
#include "collectives/context.hpp"

// A small call's input goes inline with its header to every rank, and each rank then works out its
// own output. So the call takes no exchange beyond the check.
namespace closeranks::internal {

/// Puts this rank's inline payload in its slot. False if the input is too large.
bool load_inline_payload(CollectiveContext& context);

/// On a leader, after the step: appends the host's inline payloads, reduced as far as possible.
void append_inline_payloads(CollectiveContext& context, Bytes& blob);

/// Writes the output, from what each leader appended.
void unload_inline_payloads(CollectiveContext& context, const std::vector<ByteSpan>& by_host);

}  // namespace closeranks::internal
