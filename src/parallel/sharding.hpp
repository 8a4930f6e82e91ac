#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "transport/group_id.hpp"

namespace closeranks::internal {

/// Where the share of `rank` starts, and its length, if `size` ranks share `length` equally.
/// Throws std::invalid_argument if something would be left over.
std::pair<std::int64_t, std::int64_t> equal_share(std::int64_t length, int rank, int size);

/// `shape` in `ndim` dims. Surplus leading dims fold into one; missing ones get an extent of 1.
std::vector<std::int64_t> folded_shape(std::vector<std::int64_t> shape, int ndim);

/// The same on all ranks of a communicator, and different for any other communicator or epoch.
std::string group_name(GroupId id);

}  // namespace closeranks::internal
