#include "devices/dispatch.hpp"

#include <nanobind/stl/string.h>

#include <string>
#include <utility>
#include <vector>

#include "arrays/dlpack.hpp"
#include "devices/device_call.hpp"
#include "support/objects.hpp"

namespace closeranks::python {
namespace {

nb::object devices_function(const char* name) {
  return nb::module_::import_("closeranks._devices").attr(name);
}

}  // namespace

void throw_if_on_device(const GivenArguments& given, const std::exception& error) {
  const auto* raised = dynamic_cast<const nb::python_error*>(&error);
  if (raised != nullptr && !raised->matches(PyExc_Exception)) return;
  if (nb::cast<bool>(devices_function("on_device")(given.x, given.out))) throw FoundOnDevice();
}

nb::object run_on_device(PyCommunicator& self, internal::Collective collective, Mode mode,
                         const GivenArguments& given) {
  nb::dict options;
  for (const auto& [name, value] :
       {std::pair("wire", given.wire), std::pair("op", given.op), std::pair("factor", given.factor),
        std::pair("root", given.root), std::pair("dim", given.dim),
        std::pair("splits", given.splits), std::pair("recv_splits", given.recv_splits)}) {
    if (value) options[name] = value;
  }
  return devices_function("run")(nb::find(self), collective, given.x, given.out, options,
                                 mode == Mode::async);
}

void release_devices(const PyCommunicator& self, bool failing) {
  const CommHandle& latest = self.history->latest;
  if ((!latest || latest == self.core) && !self.core.inherited()) self.history->hccl.reset();
  const nb::object context = self.history->device_context;
  // The context may be that of a later epoch.
  if (!context || self.core.inherited() ||
      nb::cast<std::uint64_t>(context.attr("epoch")) != self.core.epoch()) {
    return;
  }
  self.history->device_context.reset();
  context.attr("close")(failing);
}

void bind_devices(nb::module_& module) {
  using Self = PyCommunicator;
  bind_device_call(module);
  nb::borrow<nb::class_<Self>>(module.attr("Communicator"))
      .def(
          "hccl_comm_name",
          [](nb::handle_t<Self> self, nb::handle device) {
            return devices_function("hccl_comm_name")(self, device);
          },
          nb::arg("device") = "npu",
          "A collective: the name of an HCCL communicator over the ranks of elastic_info(), for "
          "Ascend's fused operators alone. It is valid until a grow() that admits ranks.");
  module.def("hccl_of",
             [](const Self& self) { return self.history->hccl ? self.history->hccl : nb::none(); });
  module.def("set_hccl", [](Self& self, nb::object hccl) { self.history->hccl = std::move(hccl); });
  module.def("device_context", [](const Self& self) {
    return self.history->device_context ? self.history->device_context : nb::none();
  });
  module.def("set_device_context", [](Self& self, nb::object context) {
    self.history->device_context = std::move(context);
  });
  module.def("borrow_cpu_memory", [](bool allowed) { borrows_host_memory = allowed; });
  module.def("reject_call", [](Self& self, internal::Collective collective, const nb::str& text,
                               bool async_op) {
    const std::string reason = reason_of(text);
    without_gil([&] {
      self.core.run_rejected(collective, reason, async_op ? Mode::async : Mode::blocking);
    });
  });
  module.def("share_faults", [](Self& outer, Self& inner, const std::string& needed_by) {
    return without_gil([&] { return outer.core.share_faults(inner.core, needed_by); });
  });
  module.def("report_backend_timeout", [](Self& self, const std::string& during) {
    without_gil([&] { self.core.report_executor_timeout(during); });
  });
  module.def("report_own_fault", [](Self& self, const nb::str& text) {
    const std::string what = text_of(text);
    without_gil([&] { self.core.abort(what); });
  });
  module.def("timeout_of", [](Self& self) { return self.core.timeout().count(); });
}

}  // namespace closeranks::python
