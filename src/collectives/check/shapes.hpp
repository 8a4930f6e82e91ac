#pragma once

#include <cstdint>
#include <vector>

#include "collectives/call.hpp"

namespace closeranks::internal {

/// The shape of the output on `rank`, for an input of `shape` that the collective cuts or joins
/// along `dim`. Each list of splits is empty, for equal pieces, or has passed validate_splits().
/// Throws std::invalid_argument for a bad `dim`, or if the result is too large.
std::vector<std::int64_t> output_shape(Collective collective, std::vector<std::int64_t> shape,
                                       int dim, const std::vector<std::int64_t>& input_splits,
                                       const std::vector<std::int64_t>& output_splits, int rank,
                                       int size);

}  // namespace closeranks::internal
