// The Communicator's methods that deal with lost and new ranks.

#include <nanobind/stl/vector.h>

#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "calls/work.hpp"
#include "devices/dispatch.hpp"

namespace closeranks::python {
namespace {

using internal::Collective;
using nb::handle;

nb::object successor_of(const PyCommunicator& self, CommHandle comm) {
  self.history->latest = comm;
  release_devices(self);
  nb::module_::import_("closeranks._mesh").attr("invalidate")(self);
  release_ended_refs();
  return nb::cast(PyCommunicator{std::move(comm), self.history});
}

nb::object shrink(PyCommunicator& self, handle exclude) {
  follow_jitted_calls(self.core, JittedFailure::ignore);
  const std::vector<int> ids = to_ints(exclude, "exclude");
  return successor_of(self, without_gil([&] { return self.core.shrink(ids); }));
}

internal::TakeJoinRequests ask_in_python(handle join_mailbox) {
  if (!join_mailbox) return {};
  return [join_mailbox] {
    const nb::gil_scoped_acquire gil;
    std::vector<std::string> infos;
    for (const nb::bytes& info : nb::cast<std::vector<nb::bytes>>(join_mailbox())) {
      infos.emplace_back(info.c_str(), info.size());
    }
    return infos;
  };
}

nb::object grow(nb::handle_t<PyCommunicator> object, handle count, handle timeout) {
  auto& self = nb::cast<PyCommunicator&>(object);
  int wanted = 0;
  std::optional<Seconds> limit;
  prepare_in_turn(self.core, Collective::grow, [&] {
    wanted = to_int(count, "count");
    limit = to_timeout(timeout);
  });
  const nb::object join_mailbox = self.history->join_mailbox;
  auto grown =
      without_gil([&] { return self.core.grow(wanted, limit, ask_in_python(join_mailbox)); });
  return grown ? successor_of(self, std::move(grown)) : nb::borrow(object);
}

bool agree(PyCommunicator& self, handle flag) {
  bool mine = false;
  prepare_in_turn(self.core, Collective::agree, [&] { mine = to_flag(flag, "flag"); });
  return without_gil([&] { return self.core.agree(mine); });
}

nb::object elastic_info(PyCommunicator& self, handle experts, handle shared_ranks, handle exclude) {
  const auto table = self.core.elastic_info(to_int(experts, "num_experts"),
                                            to_int(shared_ranks, "shared_expert_ranks"),
                                            to_ints(exclude, "exclude"));
  return nb::module_::import_("numpy").attr("array")(table, "int32");
}

}  // namespace

Work elastic_barrier(PyCommunicator& self, handle table, handle timeout, Mode mode) {
  follow_jitted_calls(self.core);
  const std::vector<int> entries = to_ints(table, "elastic_info");
  const std::optional<Seconds> limit = to_timeout(timeout);
  return without_gil([&] { return self.core.elastic_barrier(entries, limit, mode); });
}

void bind_recovery(nb::module_& module, nb::class_<PyCommunicator>& type) {
  using Self = PyCommunicator;
  const auto exclude = nb::arg("exclude").none() = nb::tuple();
  type.def_prop_ro(
          "elastic", [](const Self& self) { return self.core.elastic(); },
          "Whether each collective succeeds on all survivors or on none.")
      .def("shrink", shrink, exclude,
           "Wait until all survivors have called this, close this communicator and return theirs. "
           "It lacks the members whose ids any of them passed in `exclude`.")
      .def("grow", grow, nb::arg("count").none() = 0, nb::arg("timeout") = nb::none(),
           "A collective. Admit the newcomers that are waiting, once there are at least `count`, "
           "close this communicator and return the larger one. If there are none, return this one.")
      .def("agree", agree, nb::arg("flag").none(),
           "A collective: whether flag is true on all ranks.")
      .def(
          "interrupt", [](Self& self) { without_gil([&] { self.core.interrupt(); }); },
          "Break, on all ranks, every communicator that descends from the same init().")
      .def("elastic_info", elastic_info, nb::arg("num_experts").none() = 0,
           nb::arg("shared_expert_ranks").none() = 0, nb::kw_only(), exclude,
           "Return Ascend's elastic table for the members, less the ids in `exclude`.");
  module.def("set_join_mailbox", [](Self& self, nb::callable join_mailbox) {
    self.history->join_mailbox = std::move(join_mailbox);
  });
  module.def("latest", [](nb::handle_t<Self> object) {
    const auto& self = nb::cast<const Self&>(object);
    const auto& latest = self.history->latest;
    return latest && latest != self.core ? nb::cast(Self{latest, self.history})
                                         : nb::borrow(object);
  });
}

}  // namespace closeranks::python
