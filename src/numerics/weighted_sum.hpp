#pragma once

#include <cstddef>

#include "base/settings.hpp"
#include "closeranks/types.hpp"

namespace closeranks::internal {

/// Starts from zero and adds each row times its weight, in order and in fp32, then rounds once.
struct WeightedRows {
  const std::byte* const* rows;
  const float* weights;
  int row_count;
  std::size_t count;  ///< Elements in a row, and in the output.
  std::byte* output;
};

using WeightedSum = void (*)(const WeightedRows&);

/// Null unless `dtype` is float32, bfloat16 or float16.
WeightedSum find_weighted_sum(Isa isa, DType dtype);

// Each of these is a build of weighted_sum.cpp.
namespace portable {
WeightedSum find_weighted_sum(DType dtype);
}
namespace avx2 {
WeightedSum find_weighted_sum(DType dtype);
}
namespace avx512 {
WeightedSum find_weighted_sum(DType dtype);
}
namespace neon {
WeightedSum find_weighted_sum(DType dtype);
}

}  // namespace closeranks::internal
