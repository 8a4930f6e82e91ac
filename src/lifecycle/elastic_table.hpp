#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "control/group.hpp"

namespace closeranks::internal {

/// Which of a communicator's original ranks are in, as Ascend's `elastic_info` says it.
struct ElasticTable {
  /// These two throw std::invalid_argument.
  static ElasticTable of(const Group& group, int experts, int shared_ranks,
                         const std::vector<int>& excluded_ids);
  static ElasticTable decode(std::span<const std::int32_t> entries, int width);

  std::vector<std::int32_t> encode() const;

  int width;                 ///< How many original ranks there are.
  std::vector<int> origins;  ///< By new rank.
  int shared_ranks = 0;
  int experts = 0;
};

}  // namespace closeranks::internal
