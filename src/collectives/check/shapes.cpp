#include "collectives/check/shapes.hpp"

#include <numeric>
#include <stdexcept>

#include "collectives/check/validate.hpp"

namespace closeranks::internal {

std::vector<std::int64_t> output_shape(Collective collective, std::vector<std::int64_t> shape,
                                       int dim, const std::vector<std::int64_t>& input_splits,
                                       const std::vector<std::int64_t>& output_splits, int rank,
                                       int size) {
  const bool cuts = traits_of(collective).input == Form::pieces;
  const bool joins = traits_of(collective).output == Form::pieces;
  if (!cuts && !joins) return shape;
  std::int64_t& extent = shape[validate_dim(dim, static_cast<int>(shape.size()))];
  if (!joins) {
    extent = input_splits.empty() ? extent / size : input_splits[rank];
  } else if (!output_splits.empty()) {
    extent = std::reduce(output_splits.begin(), output_splits.end());
  } else if (!cuts && __builtin_mul_overflow(extent, size, &extent)) {
    throw std::invalid_argument("the result's extent overflows");
  }
  return shape;
}

}  // namespace closeranks::internal
