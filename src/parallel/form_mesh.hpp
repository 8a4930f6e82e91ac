#pragma once

#include <memory>
#include <vector>

#include "parallel/rank_layout.hpp"

namespace closeranks::internal {

struct FormedMesh {
  RankLayout layout;
  std::vector<std::shared_ptr<CommunicatorImpl>> groups;  ///< This rank's, one for each partition.
};

/// A collective, in which all ranks must give the same shape. A rank with a bad one takes its turn
/// and throws std::invalid_argument; the others throw Mismatch.
FormedMesh form_mesh(CommunicatorImpl& parent, const MeshShape& shape);

}  // namespace closeranks::internal
