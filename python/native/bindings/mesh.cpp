// What closeranks.Mesh and closeranks.sharding are made of.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "calls/work.hpp"

namespace closeranks::python {
namespace {

using internal::RankLayout;

std::string to_axis_names(nb::handle object, const char* name) {
  return to_text(object, name, "a string, such as 'tp-dp'");
}

MeshShape to_mesh_shape(const nb::dict& choices) {
  MeshShape shape;
  for (const auto [key, value] : choices) {
    const std::string name = to_text(key, "a keyword", "a string");
    if (name == "tp") {
      shape.tp = to_int(value, "tp");
    } else if (name == "cp") {
      shape.cp = to_int(value, "cp");
    } else if (name == "pp") {
      shape.pp = to_int(value, "pp");
    } else if (name == "ep") {
      shape.ep = to_int(value, "ep");
    } else if (name == "etp") {
      if (!value.is_none()) shape.etp = to_int(value, "etp");
    } else if (name == "order") {
      shape.order = to_axis_names(value, "order");
    } else {
      throw TypeError(internal::concat("a Mesh takes tp, cp, pp, ep, etp and order, not ", name,
                                       "; dp and edp take the ranks that are left"));
    }
  }
  return shape;
}

std::pair<RankLayout, std::vector<PyCommunicator>> form_mesh(PyCommunicator& comm,
                                                             const nb::dict& choices) {
  MeshShape shape;
  prepare_in_turn(comm.core, internal::Collective::all_gather,
                  [&] { shape = to_mesh_shape(choices); });
  auto mesh = without_gil([&] { return internal::form_mesh(*comm.core.impl(), shape); });
  std::vector<PyCommunicator> groups;
  groups.reserve(mesh.groups.size());
  for (auto& group : mesh.groups) groups.push_back({std::move(group)});
  return {std::move(mesh.layout), std::move(groups)};
}

std::vector<std::pair<std::string, int>> extents_of_grid(const RankLayout& layout, bool expert) {
  std::vector<std::pair<std::string, int>> extents;
  for (const auto& axis : layout.grid(expert)) extents.emplace_back(axis.name, axis.extent);
  return extents;
}

}  // namespace

void bind_mesh(nb::module_& module) {
  nb::class_<RankLayout>(module, "RankLayout")
      .def("__init__", [](RankLayout* self, const nb::dict& choices,
                          int size) { new (self) RankLayout(to_mesh_shape(choices), size); })
      .def(
          "partition_along",
          [](const RankLayout& self, nb::handle axes) {
            return self.partition_along(to_axis_names(axes, "an axis"));
          },
          nb::arg("axes").none())
      .def("groups", &RankLayout::groups)
      .def("grid", extents_of_grid);
  module.def("form_mesh", form_mesh);
  module.def("equal_share", [](std::int64_t length, const PyCommunicator& group) {
    return internal::equal_share(length, group.core.rank(), group.core.size());
  });
  module.def(
      "folded_shape",
      [](std::vector<std::int64_t> shape, nb::handle ndim) {
        return internal::folded_shape(std::move(shape), to_int(ndim, "ndim"));
      },
      nb::arg("shape"), nb::arg("ndim").none());
  module.def("check_storage", [](nb::handle x) { checked_memory(x, "x"); });
  module.def("group_name",
             [](const PyCommunicator& group) { return internal::group_name(group.core.id()); });
}

}  // namespace closeranks::python
