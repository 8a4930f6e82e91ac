#pragma once

#include "numerics/reduce.hpp"

// Each of these is a build of kernels.cpp. Call one only on a CPU that runs its instruction set.
namespace closeranks::internal {

namespace portable {
ReduceKernel find_kernel(DType dtype, Op op);
}
namespace avx2 {
ReduceKernel find_kernel(DType dtype, Op op);
}
namespace avx512 {
ReduceKernel find_kernel(DType dtype, Op op);
}
namespace neon {
ReduceKernel find_kernel(DType dtype, Op op);
}

}  // namespace closeranks::internal
