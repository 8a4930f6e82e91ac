
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>
#include <vector>

#include "api/internal.hpp"

namespace closeranks::python {
namespace {

std::vector<std::pair<std::vector<int>, int>> share_cpus(
    int ranks, const std::vector<std::optional<int>>& nodes, const std::string& root) {
  const auto cores = internal::read_cores(internal::allowed_cpus(), root);
  const auto even = internal::share_cores(cores, ranks, internal::read_cpu_quota(root));
  std::vector<std::pair<std::vector<int>, int>> shares;
  for (auto& share : internal::deal_by_node(even, cores, nodes)) {
    shares.emplace_back(std::move(share.cpus), share.threads);
  }
  return shares;
}

}  // namespace

void bind_cpus(nanobind::module_& module) {
  module.def("share_cpus", &share_cpus, nanobind::arg("ranks"), nanobind::arg("nodes"),
             nanobind::arg("root"),
             "For each rank, the CPUs to pin it to (none: do not pin) and its compute threads.");
}

}  // namespace closeranks::python
