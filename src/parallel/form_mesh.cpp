#include "parallel/form_mesh.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <stdexcept>

#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "lifecycle/create.hpp"

namespace closeranks::internal {
namespace {

constexpr std::array kChosenAxes{"tp", "cp", "pp", "ep", "etp"};

/// A MeshShape as it travels. Only a bad order is too long for it.
struct ShownShape {
  std::array<std::int32_t, kChosenAxes.size()> extents;
  std::int32_t bad;
  std::array<char, 32> order;
};

std::vector<ShownShape> gather_shapes(CommunicatorImpl& parent, const MeshShape& shape, bool bad) {
  ShownShape mine{
      {shape.tp, shape.cp, shape.pp, shape.ep, shape.etp.value_or(shape.tp)}, bad ? 1 : 0, {}};
  shape.order.copy(mine.order.data(), mine.order.size());
  std::vector<ShownShape> shapes(parent.size());
  parent.run({Collective::all_gather, Array(&mine, 1), shapes}, Mode::blocking);
  return shapes;
}

/// Adds "tp: ranks 0, 2 passed 2; rank 1 passed 4" to `findings`, unless all passed the same.
template <class Field>
void compare_shapes(const std::vector<ShownShape>& shapes, const char* name, Field&& field,
                    std::vector<std::string>& findings) {
  std::map<decltype(field(shapes.front())), std::vector<int>> camps;
  for (int rank = 0; rank < std::ssize(shapes); ++rank) camps[field(shapes[rank])].push_back(rank);
  if (camps.size() == 1) return;
  std::vector<std::string> claims;
  claims.reserve(camps.size());
  for (const auto& [value, ranks] : camps) {
    claims.push_back(concat(name_ranks(ranks), " passed ", value));
  }
  findings.push_back(concat(name, ": ", join(claims, "; ")));
}

void require_equal_shapes(const std::vector<ShownShape>& shapes, const std::vector<int>& members) {
  std::vector<std::string> findings;
  for (std::size_t axis = 0; axis < kChosenAxes.size(); ++axis) {
    const auto extent = [&](const ShownShape& shape) { return shape.extents[axis]; };
    compare_shapes(shapes, kChosenAxes[axis], extent, findings);
  }
  const auto order = [](const ShownShape& shape) {
    return std::string(shape.order.begin(), std::ranges::find(shape.order, '\0'));
  };
  compare_shapes(shapes, "order", order, findings);
  std::vector<int> at_fault;
  for (std::size_t rank = 0; rank < shapes.size(); ++rank) {
    if (shapes[rank].bad != 0) at_fault.push_back(members[rank]);
  }
  if (findings.empty() && at_fault.empty()) return;
  if (findings.empty()) findings.emplace_back("whether the shape is valid");
  throw Mismatch(concat("Mesh: the ranks disagree on ", join(findings, "; and on ")), at_fault);
}

}  // namespace

FormedMesh form_mesh(CommunicatorImpl& parent, const MeshShape& shape) {
  std::optional<RankLayout> layout;
  try {
    layout.emplace(shape, parent.size());
  } catch (const std::invalid_argument&) {
    try {
      gather_shapes(parent, shape, true);
    } catch (const Error&) {
      // The bad shape is the better thing to report. A fault shows again in the next call.
    }
    throw;
  }
  require_equal_shapes(gather_shapes(parent, shape, false), parent.group().members);
  FormedMesh mesh{std::move(*layout)};
  for (int partition = 0; partition < mesh.layout.partitions(); ++partition) {
    mesh.groups.push_back(split(parent, mesh.layout.leader(partition, parent.rank()), 0));
  }
  // A split can fail in one group alone. On an elastic communicator this fails for all or none.
  parent.run({Collective::barrier}, Mode::blocking);
  return mesh;
}

}  // namespace closeranks::internal
