#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "closeranks/communicator.hpp"

namespace closeranks {

namespace internal {
class RankLayout;
}  // namespace internal

#pragma GCC visibility push(default)

/// Two grids over the same ranks, as in Megatron-LM. The dense one has the axes tp, cp, dp and pp,
/// and the experts' has etp, ep, edp and the same pp. dp and edp take the ranks that are left.
struct MeshShape {
  int tp = 1;
  int cp = 1;
  int pp = 1;
  int ep = 1;
  /// By default, tp.
  std::optional<int> etp{};
  /// Fastest axis first. Here tp stands for etp too, and dp for edp. One of size 1 may be left out.
  std::string order = "tp-cp-ep-dp-pp";
};

/// A rank's communicators along the axes of a MeshShape, and along every combination of them.
/// After shrink() or grow(), `mesh = Mesh(comm, mesh.shape())` replaces it.
class Mesh {
 public:
  /// A collective, which forms all the groups. None of them is `comm` itself.
  Mesh(Communicator& comm, MeshShape shape);
  Mesh(Mesh&&) = default;
  Mesh& operator=(Mesh&&) = default;

  /// The ranks that differ from this one only along `axes`, such as "tp" or "dp-cp", in ascending
  /// order. It is not a collective. Axes that give the same groups give the same communicator.
  Communicator& operator[](std::string_view axes);
  /// All the groups along `axes`, as ranks of the communicator that the mesh was made from.
  std::vector<std::vector<int>> groups(std::string_view axes) const;
  const MeshShape& shape() const { return shape_; }

  /// Closes its communicators. The destructor does the same.
  void close();

 private:
  const internal::RankLayout& layout() const;

  MeshShape shape_;
  std::shared_ptr<const internal::RankLayout> layout_;
  std::vector<Communicator> communicators_;
};

#pragma GCC visibility pop

}  // namespace closeranks
