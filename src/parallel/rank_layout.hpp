#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "closeranks/mesh.hpp"

namespace closeranks::internal {

/// Which ranks share a group in a mesh. It is arithmetic only. A bad shape or a bad name of an axis
/// throws std::invalid_argument.
class RankLayout {
 public:
  struct Axis {
    std::string name;
    int extent;
    int stride;
  };
  /// Fastest axis first.
  using Grid = std::vector<Axis>;

  RankLayout(const MeshShape& shape, int size);

  const Grid& grid(bool expert) const { return expert ? expert_ : dense_; }

  /// A *partition* is one way to divide the ranks into groups. They are numbered from 0, and all
  /// sets of axes that divide the ranks alike have the same.
  int partitions() const { return static_cast<int>(partitions_.size()); }
  int partition_along(std::string_view axes) const;
  /// The lowest rank in the group of `rank`.
  int leader(int partition, int rank) const;
  /// Groups and their members are in ascending order.
  std::vector<std::vector<int>> groups(int partition) const;

 private:
  struct Partition {
    Grid varying;
    /// Every other group is this one, shifted. So it identifies the partition.
    std::vector<int> first_group;
  };

  void check_pipelines(std::string_view order) const;
  void add_partitions(const Grid& grid);
  int find_partition(const std::vector<int>& first_group) const;

  int size_;
  Grid dense_;
  Grid expert_;
  std::vector<Partition> partitions_;
};

}  // namespace closeranks::internal
