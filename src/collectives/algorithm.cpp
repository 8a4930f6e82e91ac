#include "collectives/algorithm.hpp"

#include <array>

namespace closeranks::internal {

std::string_view name_of(Algorithm algorithm) {
  // clang-format off
  static constexpr auto kNames = std::to_array<std::string_view>({
      "none", "custom", "fast_path", "shm_barrier", "shm_one_shot", "shm_two_shot",
      "shm_reduce_scatter", "shm_broadcast", "shm_all_gather", "shm_all_to_all", "bruck_barrier", "bruck_inline",
      "hierarchical_all_reduce", "hierarchical_reduce", "hierarchical_reduce_scatter",
      "hierarchical_all_gather", "tree_broadcast", "chain_broadcast", "direct_all_to_all",
      "compressed_all_reduce", "compressed_reduce_scatter", "compressed_all_gather",
      "compressed_broadcast", "compressed_chain_broadcast", "compressed_all_to_all",
  });
  // clang-format on
  static_assert(kNames.size() == static_cast<std::size_t>(Algorithm::compressed_all_to_all) + 1);
  return kNames[static_cast<std::size_t>(algorithm)];
}

}  // namespace closeranks::internal
