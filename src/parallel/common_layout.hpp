#pragma once

#include <functional>
#include <vector>

#include "parallel/rank_layout.hpp"

namespace closeranks::internal {

using AllGather = std::function<void(const Array& input, const Pieces& output)>;

/// A collective: the layout of `shape` over `members`, once all of them have shown the same shape.
/// A rank with a bad one takes its turn and throws std::invalid_argument; the others throw
/// Mismatch.
RankLayout common_layout(const MeshShape& shape, const std::vector<int>& members,
                         const AllGather& all_gather);

}  // namespace closeranks::internal
