// What the torch backend needs beyond the public API.

#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "calls/work.hpp"
#include "torch/operands.hpp"

namespace closeranks::python {
namespace {

using internal::Call;
using internal::Collective;
using internal::Results;
using nb::handle;

void require_reducible_together(const std::vector<Call>& calls) {
  const Call& first = calls.front();
  if (first.reduction.op == Op::avg || first.reduction.op == Op::premul_sum) {
    throw std::invalid_argument("AVG and PREMUL_SUM take one tensor from each rank");
  }
  for (const Call& call : calls) {
    const Array& array = call.output.whole();
    if (array.count() != first.output.whole().count() ||
        array.dtype() != first.output.whole().dtype()) {
      throw std::invalid_argument("tensors that are reduced together must be alike");
    }
  }
}

nb::object run_flat(PyCommunicator& self, Collective collective, handle input, handle output,
                    handle async_op, handle op, handle factor, handle root, handle input_splits,
                    handle output_splits, handle wire, handle timeout) {
  const Mode mode = to_mode_in_turn(self.core, collective, async_op);
  Call call{collective};
  CallState call_state;
  prepare_in_turn(self.core, collective, mode, call_state, [&] {
    call.reduction = to_reduction(op, factor);
    call.root = to_int(root, "the root");
    call.wire = to_wire(wire);
    call.timeout = to_timeout(timeout);
    borrow_operands(call, call_state.refs, input, output, input_splits, output_splits,
                    self.core.size());
  });
  Work work = without_gil([&] { return self.core.run_aliased(std::move(call), mode); });
  return result_or_work(std::move(work), std::move(call_state), mode);
}

nb::object run_batch(PyCommunicator& self, Collective collective, const nb::list& inputs,
                     const nb::list& outputs, handle async_op, handle op, handle factor,
                     handle root, handle timeout, bool reduce_together) {
  const Mode mode = to_mode_in_turn(self.core, collective, async_op);
  std::vector<Call> calls;
  CallState call_state;
  prepare_in_turn(self.core, collective, mode, call_state, [&] {
    const Call model{collective,         {}, {}, to_reduction(op, factor), to_int(root, "the root"),
                     to_timeout(timeout)};
    calls = borrow_pairs(model, call_state.refs, inputs, outputs);
    if (reduce_together) require_reducible_together(calls);
  });
  const Results results = reduce_together ? Results::reduced_together : Results::separate;
  Work work = without_gil([&] { return self.core.run_batch(std::move(calls), mode, results); });
  return result_or_work(std::move(work), std::move(call_state), mode);
}

nb::object fault(PyCommunicator& self) {
  const std::exception_ptr thrown = self.core.error();
  if (!thrown) return nb::none();
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return to_python(error);
  }
}

}  // namespace

void bind_torch_calls(nb::module_& module) {
  nb::enum_<Collective> collectives(module, "Collective");
  for (std::size_t index = 0; index < internal::kTraits.size(); ++index) {
    collectives.value(internal::kTraits[index].name, static_cast<Collective>(index));
  }
  module.def("run_flat", run_flat, nb::arg("communicator"), nb::arg("collective"),
             nb::arg("input").none(), nb::arg("output").none(), nb::arg("async_op"),
             nb::arg("op") = "sum", nb::arg("factor") = nb::none(), nb::arg("root") = 0,
             nb::arg("input_splits") = nb::none(), nb::arg("output_splits") = nb::none(),
             nb::arg("wire") = nb::none(), nb::arg("timeout") = nb::none());
  module.def("run_batch", run_batch, nb::arg("communicator"), nb::arg("collective"),
             nb::arg("inputs"), nb::arg("outputs"), nb::arg("async_op"), nb::arg("op") = "sum",
             nb::arg("factor") = nb::none(), nb::arg("root") = 0, nb::arg("timeout") = nb::none(),
             nb::arg("reduce_together") = false);
  bind_torch_futures(module);
  bind_torch_methods(module);
  module.def("set_timeout", [](PyCommunicator& self, handle timeout) {
    self.core.set_timeout(to_timeout(timeout).value());
  });
  module.def("abort", [](PyCommunicator& self) {
    without_gil([&] { self.core.abort("aborted the group"); });
  });
  module.def("wait_for_collectives",
             [](PyCommunicator& self) { without_gil([&] { self.core.wait_for_collectives(); }); });
  module.def("fault", fault);
  module.def("is_closed", [](const PyCommunicator& self) { return self.core.closed(); });
  module.def("hosts", [](const PyCommunicator& self) { return self.core.hosts(); });
}

}  // namespace closeranks::python
