#include "parallel/sharding.hpp"

#include <functional>
#include <iomanip>
#include <numeric>
#include <stdexcept>

#include "base/text.hpp"

namespace closeranks::internal {

std::pair<std::int64_t, std::int64_t> equal_share(std::int64_t length, int rank, int size) {
  const std::int64_t share = length / size;
  if (length % size != 0) {
    throw std::invalid_argument(concat("cannot split a length of ", length, " equally among ", size,
                                       " ranks: ", length, " = ", size, " * ", share, " + ",
                                       length % size));
  }
  return {rank * share, share};
}

std::vector<std::int64_t> folded_shape(std::vector<std::int64_t> shape, int ndim) {
  constexpr int kMostDims = 64;
  if (ndim < 1 || ndim > kMostDims) {
    throw std::invalid_argument(concat("ndim must be from 1 to ", kMostDims, ", not ", ndim));
  }
  if (std::ssize(shape) < ndim) shape.insert(shape.begin(), ndim - shape.size(), 1);
  const auto first_kept = shape.end() - ndim;
  *first_kept = std::accumulate(shape.begin(), first_kept, *first_kept, std::multiplies());
  return {first_kept, shape.end()};
}

std::string group_name(GroupId id) {
  return concat("closeranks-", std::hex, std::setfill('0'), std::setw(16), id.communicator,
                std::dec, "-", id.epoch);
}

}  // namespace closeranks::internal
