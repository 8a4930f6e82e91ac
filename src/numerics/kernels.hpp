#pragma once

#include "numerics/reduce.hpp"
#include "numerics/stages.hpp"

namespace closeranks::internal {

constexpr int kMaxFusedSources = 8;

/// Everything that serves one dtype and operator. All null if the operator is not defined on it.
struct Kernels {
  ReduceKernel reduce;
  void (*reduce_subtrees)(const SubtreeArgs&);
  const Stages* stages;

  // Fast paths for 2 to kMaxFusedSources sources, or null.
  ReduceKernel raw_to_accumulators;
  ReduceKernel accumulators_to_accumulators;
  ReduceKernel accumulators_to_result;
};

/// All null if `isa` is not supported.
Kernels find_kernels(Isa isa, DType dtype, Op op);

// Each of these is a build of reduce_kernels.cpp. Call one only on a CPU that runs its instruction
// set.
namespace portable {
Kernels find_kernels(DType dtype, Op op);
}
namespace avx2 {
Kernels find_kernels(DType dtype, Op op);
}
namespace avx512 {
Kernels find_kernels(DType dtype, Op op);
}
namespace neon {
Kernels find_kernels(DType dtype, Op op);
}

}  // namespace closeranks::internal
