#include "lifecycle/elastic_table.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/text.hpp"

namespace closeranks::internal {
namespace {

enum Field : std::size_t { kScaledDown, kRanks, kSharedRanks, kExperts, kFields };

void require_in_range(const std::string& what, int value, int lowest, int highest) {
  if (value >= lowest && value <= highest) return;
  throw std::invalid_argument(
      concat(what, " is ", value, ", but must be from ", lowest, " to ", highest));
}

std::string entry_name(std::size_t index, const char* meaning) {
  return concat("elastic_info[", index, "], ", meaning, ",");
}

}  // namespace

ElasticTable ElasticTable::of(const Group& group, int experts, int shared_ranks,
                              const std::vector<int>& excluded_ids) {
  ElasticTable table{group.width, group.origins, shared_ranks};
  for (const int id : excluded_ids) std::erase(table.origins, group.origins[group.rank_of(id)]);
  std::ranges::sort(table.origins);
  require_in_range("num_experts", experts, 0, INT32_MAX);
  require_in_range("shared_expert_ranks", shared_ranks, 0, table.width - 1);
  const int routing = table.width - shared_ranks;
  if (experts % routing != 0) {
    throw std::invalid_argument(concat(experts, " experts do not divide among the ", routing,
                                       " original ranks that have no shared expert"));
  }
  const int still_routing = static_cast<int>(table.origins.size()) - shared_ranks;
  if (still_routing < 1) {
    throw std::invalid_argument(concat("the table would have ", table.origins.size(),
                                       " ranks, but needs one more than its ", shared_ranks,
                                       " shared-expert ranks"));
  }
  // The shared roles pass to the first ranks, so any loss costs one rank's routed experts.
  table.experts = experts / routing * still_routing;
  return table;
}

ElasticTable ElasticTable::decode(std::span<const std::int32_t> entries, int width) {
  const auto half = static_cast<std::size_t>(width);
  if (entries.size() != kFields + 2 * half) {
    throw std::invalid_argument(concat("elastic_info has ", entries.size(), " entries, but needs ",
                                       kFields + 2 * half, ": 4 + 2 x ", width, " original ranks"));
  }
  require_in_range(entry_name(kScaledDown, "the flag"), entries[kScaledDown], 0, 1);
  ElasticTable table{width, std::vector<int>(half)};
  std::iota(table.origins.begin(), table.origins.end(), 0);
  if (entries[kScaledDown] == 0) return table;

  const int ranks = entries[kRanks];
  require_in_range(entry_name(kRanks, "the number of ranks"), ranks, 1, width);
  table.shared_ranks = entries[kSharedRanks];
  require_in_range(entry_name(kSharedRanks, "the shared-expert ranks"), table.shared_ranks, 0,
                   ranks);
  table.experts = entries[kExperts];
  require_in_range(entry_name(kExperts, "the number of experts"), table.experts, 0, INT32_MAX);
  const auto new_ranks = entries.subspan(kFields, half);
  const auto origins = entries.subspan(kFields + half, ranks);
  for (std::size_t index = 0; index < half; ++index) {
    require_in_range(entry_name(kFields + index, "a new rank"), new_ranks[index], -1, ranks - 1);
    if (index >= origins.size()) continue;
    require_in_range(entry_name(kFields + half + index, "an original rank"), origins[index], 0,
                     width - 1);
  }
  const auto not_inverse = [](int origin, int rank) {
    return std::invalid_argument(
        concat("the halves of elastic_info are not inverse: only one says ", "that original rank ",
               origin, " is new rank ", rank));
  };
  for (int index = 0; index < width; ++index) {
    const int rank = new_ranks[index];
    if (rank >= 0 && origins[rank] != index) throw not_inverse(index, rank);
    if (index < ranks && new_ranks[origins[index]] != index)
      throw not_inverse(origins[index], index);
  }
  table.origins.assign(origins.begin(), origins.end());
  return table;
}

std::vector<std::int32_t> ElasticTable::encode() const {
  const auto ranks = static_cast<int>(origins.size());
  std::vector<std::int32_t> entries{ranks < width ? 1 : 0, ranks, shared_ranks, experts};
  entries.resize(kFields + 2 * static_cast<std::size_t>(width), -1);
  for (int rank = 0; rank < ranks; ++rank) {
    entries[kFields + origins[rank]] = rank;
    entries[kFields + width + rank] = origins[rank];
  }
  return entries;
}

}  // namespace closeranks::internal
