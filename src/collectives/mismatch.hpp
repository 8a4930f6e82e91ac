#pragma once

#include <string>
#include <vector>

#include "collectives/signature.hpp"

// Signatures only show that ranks disagree. To say how, each then publishes its call as text.
namespace closeranks::internal {

std::string describe(const SignedCall& signed_call, int rank, int size);

struct Disagreement {
  std::string message;
  std::vector<int> rejected;  ///< The ranks that passed a bad argument.
};

/// `descriptions` holds what describe() gave on each rank.
Disagreement explain(const std::vector<std::string>& descriptions);

}  // namespace closeranks::internal
