#pragma once

#include <cstdint>
#include <string>

namespace closeranks::internal {

/// This process's place in its job, as its launcher describes it.
struct Identity {
  int rank = 0;
  int size = 1;
  std::string job;  ///< The same on all ranks, and different for jobs that run side by side.
};

/// Reads torchrun's variables. Throws std::invalid_argument if they are malformed or incomplete.
Identity identity_from_environment();

/// Equal for processes that can reach each other's Unix sockets.
std::uint64_t host_id();

}  // namespace closeranks::internal
