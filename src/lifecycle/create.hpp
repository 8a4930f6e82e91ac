#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "base/waiter.hpp"
#include "lifecycle/services.hpp"
#include "runtime/communicator_impl.hpp"

// From a group to a communicator.
namespace closeranks::internal {

/// Waits for this host's memory and for the first heartbeats, but not for the other hosts. If a
/// rank is lost or late meanwhile, the communicator is broken from the start, in the call `during`.
/// So it is if `parent` is interrupted.
///
/// If this rank runs short or is interrupted, the communicator is broken for all ranks and this
/// throws. A `predecessor` then keeps it, so that shrink() can go on from there.
std::shared_ptr<CommunicatorImpl> form(Group group, const Waiter& waiter, Seconds timeout, Isa isa,
                                       const char* during, CommunicatorImpl* parent = nullptr,
                                       CommunicatorImpl* predecessor = nullptr);

/// Waits until all ranks have created the communicator.
void await_all_ranks(CommunicatorImpl& impl, const Waiter& waiter, const char* during);

/// As Communicator::split; null for a rank without a color.
std::shared_ptr<CommunicatorImpl> split(CommunicatorImpl& parent, std::optional<std::int64_t> color,
                                        std::int64_t key);

}  // namespace closeranks::internal
