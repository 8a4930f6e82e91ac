#include "closeranks/mesh.hpp"

#include "closeranks/errors.hpp"
#include "parallel/common_layout.hpp"

namespace closeranks {

Mesh::Mesh(Communicator& comm, MeshShape shape) : shape_(std::move(shape)) {
  layout_ = std::make_shared<internal::RankLayout>(internal::common_layout(
      shape_, comm.members(),
      [&](const Array& input, const Pieces& output) { comm.all_gather(input, output); }));
  for (int partition = 0; partition < layout_->partitions(); ++partition) {
    communicators_.push_back(comm.split(layout_->leader(partition, comm.rank())).value());
  }
  // A split can fail in one group alone. On an elastic communicator this fails for all or none.
  comm.barrier();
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
