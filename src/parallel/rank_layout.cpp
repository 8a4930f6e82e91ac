#include "parallel/rank_layout.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>

#include "base/text.hpp"

namespace closeranks::internal {
namespace {

using Grid = RankLayout::Grid;
using AxisNames = std::vector<std::string_view>;

constexpr std::array<std::string_view, 5> kPlacesInOrder{"tp", "cp", "ep", "dp", "pp"};
// The product of three still fits 64 bits.
constexpr int kLongestAxis = 1 << 20;

/// An axis that has no stride yet. `place` is its name in the order.
struct Factor {
  const char* name;
  std::string_view place;
  int extent;
};

template <class... Parts>
[[noreturn]] void refuse_layout(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

AxisNames parse_axes(std::string_view text) {
  AxisNames names;
  for (std::size_t start = 0; start <= text.size();) {
    const std::string_view name = text.substr(start, text.find('-', start) - start);
    if (std::ranges::count(names, name) != 0) refuse_layout("'", text, "' has '", name, "' twice");
    names.push_back(name);
    start += name.size() + 1;
  }
  return names;
}

AxisNames parse_order(std::string_view text) {
  AxisNames order = parse_axes(text);
  for (const std::string_view name : order) {
    if (std::ranges::count(kPlacesInOrder, name) != 0) continue;
    refuse_layout("the order '", text, "' has '", name, "', which is none of ",
                  join(kPlacesInOrder));
  }
  return order;
}

/// The extent that `factors` leave for the axis `name`.
int remaining_extent(const char* name, const std::vector<Factor>& factors, int size,
                     const char* hint) {
  std::vector<const char*> names;
  std::vector<int> extents;
  std::int64_t product = 1;
  for (const Factor& factor : factors) {
    if (factor.extent < 1 || factor.extent > kLongestAxis) {
      refuse_layout(factor.name, " must be from 1 to ", kLongestAxis, ", not ", factor.extent);
    }
    names.push_back(factor.name);
    extents.push_back(factor.extent);
    product *= factor.extent;
  }
  if (size % product == 0) return static_cast<int>(size / product);
  refuse_layout(name, " = ranks / (", join(names, " * "), ") = ", size, " / (",
                join(extents, " * "), ") = ", size, " / ", product, ", which is not a whole number",
                hint);
}

Grid lay_out(std::vector<Factor> factors, const char* rest, std::string_view order_text, int size,
             const char* hint = "") {
  factors.push_back({rest, "dp", remaining_extent(rest, factors, size, hint)});
  const AxisNames order = parse_order(order_text);
  const auto position = [&](const Factor& factor) {
    return std::ranges::find(order, factor.place) - order.begin();
  };
  std::ranges::stable_sort(factors, {}, position);
  Grid grid;
  int stride = 1;
  for (const Factor& factor : factors) {
    if (factor.extent > 1 && position(factor) == std::ssize(order)) {
      refuse_layout(factor.name, " is ", factor.extent, ", but the order '", order_text,
                    "' has no ", factor.place);
    }
    grid.push_back({factor.name, factor.extent, stride});
    stride *= factor.extent;
  }
  return grid;
}

const RankLayout::Axis& axis_named(const Grid& grid, std::string_view name) {
  return *std::ranges::find(grid, name, &RankLayout::Axis::name);
}

std::vector<int> group_of_rank_0(const Grid& varying) {
  std::vector<int> ranks{0};
  for (const RankLayout::Axis& axis : varying) {
    const std::size_t faster = ranks.size();
    for (int step = 1; step < axis.extent; ++step) {
      for (std::size_t index = 0; index < faster; ++index) {
        ranks.push_back(ranks[index] + step * axis.stride);
      }
    }
  }
  return ranks;
}

}  // namespace

RankLayout::RankLayout(const MeshShape& shape, int size)
    : size_(size),
      dense_(lay_out({{"tp", "tp", shape.tp}, {"cp", "cp", shape.cp}, {"pp", "pp", shape.pp}}, "dp",
                     shape.order, size)),
      expert_(lay_out({{"etp", "tp", shape.etp.value_or(shape.tp)},
                       {"ep", "ep", shape.ep},
                       {"pp", "pp", shape.pp}},
                      "edp", shape.order, size,
                      shape.etp || shape.tp == 1 ? "" : "; etp is tp unless it is given")) {
  check_pipelines(shape.order);
  add_partitions(dense_);
  add_partitions(expert_);
}

void RankLayout::check_pipelines(std::string_view order) const {
  const Axis& pipeline = axis_named(dense_, "pp");
  if (pipeline.extent == 1 || order.ends_with("pp")) return;
  const int dp = axis_named(dense_, "dp").extent;
  const int edp = axis_named(expert_, "edp").extent;
  if (dp != edp) {
    refuse_layout("pp is not last in the order '", order, "', so dp and edp must be equal, but ",
                  "dp is ", dp, " and edp is ", edp);
  }
  const int expert_stride = axis_named(expert_, "pp").stride;
  if (pipeline.stride != expert_stride) {
    refuse_layout("in the order '", order, "', pipeline stages are ", pipeline.stride,
                  " ranks apart for dense layers but ", expert_stride, " for experts; put pp last");
  }
}

void RankLayout::add_partitions(const Grid& grid) {
  for (unsigned subset = 1; subset < 1U << grid.size(); ++subset) {
    Partition partition;
    for (std::size_t index = 0; index < grid.size(); ++index) {
      if ((subset >> index & 1U) != 0) partition.varying.push_back(grid[index]);
    }
    partition.first_group = group_of_rank_0(partition.varying);
    if (find_partition(partition.first_group) == partitions()) {
      partitions_.push_back(std::move(partition));
    }
  }
}

int RankLayout::find_partition(const std::vector<int>& first_group) const {
  const auto found = std::ranges::find(partitions_, first_group, &Partition::first_group);
  return static_cast<int>(found - partitions_.begin());
}

int RankLayout::partition_along(std::string_view axes) const {
  const AxisNames names = parse_axes(axes);
  for (const Grid* grid : {&dense_, &expert_}) {
    Grid varying = *grid;
    std::erase_if(varying,
                  [&](const Axis& axis) { return std::ranges::count(names, axis.name) == 0; });
    if (varying.size() == names.size()) return find_partition(group_of_rank_0(varying));
  }
  refuse_layout("a mesh has no axis '", axes, "': name one or more of tp, cp, dp and pp, ",
                "or of etp, ep, edp and pp, as in 'dp-cp'");
}

int RankLayout::leader(int partition, int rank) const {
  int lowest = rank;
  for (const Axis& axis : partitions_.at(partition).varying) {
    lowest -= rank / axis.stride % axis.extent * axis.stride;
  }
  return lowest;
}

std::vector<std::vector<int>> RankLayout::groups(int partition) const {
  std::vector<std::vector<int>> all;
  for (int rank = 0; rank < size_; ++rank) {
    if (leader(partition, rank) != rank) continue;
    for (int& member : all.emplace_back(partitions_[partition].first_group)) member += rank;
  }
  return all;
}

}  // namespace closeranks::internal
