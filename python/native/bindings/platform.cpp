// What the bootstrap and `closeranks doctor` need to know about this host.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "calls/py_communicator.hpp"

namespace closeranks::python {
namespace {

using internal::Origin;

/// Bytes, because a variable or a path need not be text.
std::string to_raw(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::object to_os_string(const std::string& raw) {
  return nb::steal(PyUnicode_DecodeFSDefaultAndSize(raw.data(), std::ssize(raw)));
}

nb::list describe_chips(const std::vector<internal::Chip>& chips) {
  nb::list described;
  for (const internal::Chip& chip : chips) {
    nb::dict entry;
    entry["model"] = to_os_string(chip.model);
    entry["address"] = chip.address;
    entry["numa_node"] = chip.node;
    described.append(entry);
  }
  return described;
}

/// This host's accelerators, as a process with a given environment would see them.
class AcceleratorHost {
 public:
  AcceleratorHost(const std::vector<std::pair<nb::bytes, nb::bytes>>& environment,
                  const std::vector<nb::bytes>& python_path, std::string root)
      : variables_({}), root_(std::move(root)) {
    internal::Environment given;
    for (const auto& [name, value] : environment) given[to_raw(name)] = to_raw(value);
    variables_ = internal::Variables(std::move(given));
    std::vector<std::string> folders;
    folders.reserve(python_path.size());
    for (const nb::bytes& folder : python_path) folders.push_back(to_raw(folder));
    found_ = internal::discover_accelerators(variables_, folders, root_);
  }

  nb::list describe() const {
    nb::list kinds;
    for (const internal::Accelerators& each : found_) {
      nb::dict entry;
      entry["kind"] = internal::name_of(each.kind);
      entry["chips"] = describe_chips(each.chips);
      entry["visible"] = describe_chips(each.visible);
      entry["restricted_by"] = each.restricted_by;
      entry["unreachable"] = each.unreachable;
      entry["runtime"] = to_os_string(each.runtime);
      kinds.append(entry);
    }
    return kinds;
  }

  std::optional<std::string> chosen() const {
    const auto choice = internal::choose_accelerators(found_, variables_);
    return choice ? std::optional<std::string>(internal::name_of(choice->kind)) : std::nullopt;
  }

  bool runtime_has_started() const {
    const auto choice = internal::choose_accelerators(found_, variables_);
    return choice && internal::runtime_has_started(choice->kind, variables_, root_);
  }

  /// Without a rank and size, those of this process's launcher.
  nb::tuple plan(Origin origin, std::optional<int> rank, std::optional<int> size, int hosts) const {
    if (rank.has_value() != size.has_value()) {
      throw std::invalid_argument("give both local_rank and local_size, or neither");
    }
    if (rank && (*rank < 0 || *rank >= *size)) {
      throw std::invalid_argument(
          internal::concat("local_rank is ", *rank, ", but local_size is ", *size));
    }
    internal::Bootstrap planned;
    if (const auto choice = internal::choose_accelerators(found_, variables_)) {
      const auto place =
          rank ? internal::LocalPlace{*rank, *size, hosts} : internal::read_local_place();
      planned = internal::plan_bootstrap(*choice, internal::list_interfaces(), place, origin,
                                         variables_, CLOSERANKS_VERSION);
    }
    nb::dict changes;
    for (const auto& [name, value] : planned.changes) changes[name.c_str()] = to_os_string(value);
    return nb::make_tuple(changes, planned.node, planned.warnings);
  }

 private:
  internal::Variables variables_;
  std::string root_;
  std::vector<internal::Accelerators> found_;
};

nb::dict describe_host(const std::string& root) {
  nb::list cores;
  for (const internal::Core& core : internal::read_cores(internal::allowed_cpus(), root)) {
    cores.append(nb::make_tuple(core.node, core.cpus));
  }
  std::map<std::string, std::vector<std::string>> interfaces;
  for (const internal::Interface& each : internal::list_interfaces()) {
    if (!each.address.link_local()) interfaces[each.name].push_back(each.address.text());
  }
  nb::dict host;
  host["cores"] = cores;
  host["cpu_quota"] = internal::read_cpu_quota(root);
  host["memory_limit"] = internal::read_memory_limit(root);
  host["interfaces"] = interfaces;
  host["rdma_ports"] = internal::active_rdma_ports(std::filesystem::path(root) / "sys");
  host["ucx_has_rdma"] = internal::ucx_has_rdma();
  return host;
}

nb::tuple describe_launch() {
  const internal::Launch launch = internal::read_launch();
  return nb::make_tuple(launch.launcher, launch.rank, launch.size);
}

nb::tuple describe_store() {
  const internal::RendezvousAddress place = internal::identity_from_environment().place;
  return nb::make_tuple(place.other_hosts.empty() ? place.host : "", place.port);
}

/// Raises what init() would for a bad setting. Returns the instruction set that it would use.
std::string check_settings() {
  const internal::Settings settings = internal::read_settings();
  internal::addresses_to_offer(internal::list_interfaces(), settings.interface);
  internal::identity_from_environment();
  if (settings.fabric == internal::Fabric::ucx) internal::start_ucx();
  return internal::name_of(internal::choose_isa(settings.isa));
}

}  // namespace

void bind_platform(nb::module_& module) {
  nb::enum_<Origin>(module, "Origin")
      .value("launcher", Origin::launcher)
      .value("rank", Origin::rank)
      .value("scheduler", Origin::scheduler);
  nb::class_<AcceleratorHost>(module, "AcceleratorHost")
      .def(nb::init<const std::vector<std::pair<nb::bytes, nb::bytes>>&,
                    const std::vector<nb::bytes>&, std::string>())
      .def("describe", &AcceleratorHost::describe)
      .def("chosen", &AcceleratorHost::chosen)
      .def("runtime_has_started", &AcceleratorHost::runtime_has_started)
      .def("plan", &AcceleratorHost::plan, nb::arg("origin"), nb::arg("local_rank").none(),
           nb::arg("local_size").none(), nb::arg("hosts"));
  module.def("describe_host", describe_host);
  module.def("describe_launch", describe_launch);
  module.def("keep_launch", internal::keep_launch);
  module.def("describe_store", describe_store);
  module.def("parse_seconds",
             [](const std::string& text) { return internal::parse_seconds(text); });
  module.def("check_settings", check_settings);
  module.def("setting_names", internal::setting_names);
}

}  // namespace closeranks::python
