// What closeranks.jax needs in Python. A call is planned while JAX traces.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "calls/xla_order.hpp"
#include "support/gil.hpp"
#include "xla/call_scope.hpp"
#include "xla/handler.hpp"
#include "xla/plan.hpp"

namespace closeranks::python {
namespace {

using Words = std::vector<std::int64_t>;

/// Checks a closeranks.jax._primitive.Call, and returns its encoded plan and its output's shape.
std::pair<Words, Words> plan_xla_call(nb::handle call, const Words& shape, const std::string& dtype,
                                      std::size_t item_size) {
  XlaPlan plan;
  plan.communicator = to_integer(call.attr("communicator"), "the communicator's number");
  const XlaCallScope scope(plan.communicator);
  const int size = scope->size();
  plan.collective = nb::cast<internal::Collective>(call.attr("collective"));
  plan.item = internal::item_type_named(dtype, item_size);
  plan.reduction = to_reduction(call.attr("op"), call.attr("factor"));
  plan.wire = to_wire(call.attr("wire"));
  plan.dim = to_int(call.attr("dim"), "dim");
  plan.root = to_int(call.attr("root"), "root");
  plan.timeout = to_timeout(call.attr("timeout"));
  plan.input_splits = to_splits(call.attr("input_splits"), size, "splits");
  plan.output_splits = to_splits(call.attr("output_splits"), size, "splits");
  const nb::object table = call.attr("elastic_info");
  if (!table.is_none()) plan.elastic_table = to_ints(table, "elastic_info");
  plan.purpose = nb::cast<std::string>(call.attr("context"));

  const Words output = internal::output_shape(plan.collective, shape, plan.dim, plan.input_splits,
                                              plan.output_splits, scope->rank(), size);
  internal::validate(
      plan.call(internal::shape_only(plan.item, shape), internal::shape_only(plan.item, output)),
      scope->rank(), size);
  return {plan.encode(), output};
}

}  // namespace

void bind_xla_calls(nb::module_& module) {
  module.def("xla_handler", [] { return nb::capsule(reinterpret_cast<void*>(handle_xla_call)); });
  module.def("xla_plan", plan_xla_call);
  module.def("serial_number", [](const PyCommunicator& self) { return self.core.serial_number(); });
  module.def("xla_is_open",
             [](std::uint64_t number) { return static_cast<bool>(CommHandle::find(number)); });
  module.def("xla_set_waiter", [](nb::callable waiter) { jitted_calls_waiter = waiter.release(); });
  module.def("with_context", [](const PyCommunicator& self, std::string context) {
    return PyCommunicator{self.core, self.history, std::move(context)};
  });
  module.def("xla_share_threads", [] { xla_threads_are_shared = true; });
  module.def("xla_interrupt", [] { without_gil(XlaCallScope::interrupt_all); });
}

}  // namespace closeranks::python
