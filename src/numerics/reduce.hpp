#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "base/settings.hpp"
#include "closeranks/types.hpp"

namespace closeranks::internal {

/// No pointer needs any alignment. `output` and `copy` may each be exactly one of the sources.
struct ReduceArgs {
  const std::byte* const* sources;  ///< One per rank, in rank order.
  int source_count;                 ///< At least 1.
  std::size_t count;                ///< Elements per source.
  std::byte* output;
  std::byte* copy;        ///< If not null, gets the result too, in the same pass.
  const double* factors;  ///< One per source; only Op::premul_sum reads them.
  /// If not null, gets what `output` held, in the same pass. Aligned to 16 bytes.
  std::byte* saved = nullptr;
  bool streams_saved = false;  ///< Whether `saved` is written past the caches.
};

/// Combines the sources element by element in the fixed pairwise tree. The bits depend on neither
/// the instruction set nor the caller's floating-point mode.
using ReduceKernel = void (*)(const ReduceArgs&);

/// Null if `op` is not defined on `dtype`.
ReduceKernel find_reduce_kernel(Isa isa, DType dtype, Op op);

/// The instruction sets that this build has and this CPU runs, fastest first.
std::vector<Isa> supported_isas();

/// The fastest one, or `forced`. Throws std::invalid_argument if `forced` is not supported.
Isa choose_isa(std::optional<Isa> forced);

}  // namespace closeranks::internal
