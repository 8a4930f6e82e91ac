#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "runtime/communicator_impl.hpp"

namespace closeranks::internal {

/// As Communicator::elastic_barrier.
Work elastic_barrier(CommunicatorImpl& parent, std::span<const std::int32_t> entries,
                     std::optional<Seconds> timeout, Mode mode);

}  // namespace closeranks::internal
