#include "closeranks/mesh.hpp"

#include "closeranks/errors.hpp"
#include "parallel/form_mesh.hpp"

namespace closeranks {

Mesh::Mesh(Communicator& comm, MeshShape shape) : shape_(std::move(shape)) {
  auto [layout, groups] = internal::form_mesh(comm.impl(), shape_);
  layout_ = std::make_shared<internal::RankLayout>(std::move(layout));
  for (auto& group : groups) communicators_.emplace_back(std::move(group));
}

Communicator& Mesh::operator[](std::string_view axes) {
  return communicators_[layout().partition_along(axes)];
}

std::vector<std::vector<int>> Mesh::groups(std::string_view axes) const {
  return layout().groups(layout().partition_along(axes));
}

void Mesh::close() {
  for (Communicator& communicator : communicators_) communicator.close();
}

const internal::RankLayout& Mesh::layout() const {
  if (!layout_) throw Error("the mesh has been moved from");
  return *layout_;
}

}  // namespace closeranks
