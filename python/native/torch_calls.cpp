// What the torch backend needs beyond the public API.

#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "bindings.hpp"
#include "torch_sides.hpp"
#include "work.hpp"

namespace closeranks::python {
namespace {

using internal::Call;
using internal::Collective;
using nb::handle;

nb::object run_flat(PyCommunicator& self, Collective collective, handle input, handle output,
                    handle async_op, handle op, handle factor, handle root, handle input_splits,
                    handle output_splits, handle wire) {
  return run_collective(self, collective, async_op, [&](Call& call, Held& held) {
    call.reduction = to_reduction(op, factor);
    call.root = to_int(root, "the root");
    call.wire = to_wire(wire);
    borrow_sides(call, held.loans, input, output, input_splits, output_splits, self.engine->size());
  });
}

nb::object run_batch(PyCommunicator& self, Collective collective, const nb::list& inputs,
                     const nb::list& outputs, handle async_op, handle op, handle factor,
                     handle root) {
  const Mode mode = to_mode_in_turn(*self.engine, collective, async_op);
  std::vector<Call> calls;
  Held held;
  prepare_in_turn(*self.engine, collective, mode, held, [&] {
    const Call model{collective, {}, {}, to_reduction(op, factor), to_int(root, "the root")};
    calls = borrow_pairs(model, held.loans, inputs, outputs);
  });
  Work work = without_gil([&] { return self.engine->run_batch(std::move(calls), mode); });
  return conclude(std::move(work), std::move(held), mode);
}

nb::object fault(PyCommunicator& self) {
  if (!self.engine->health().broken()) return nb::none();
  try {
    std::rethrow_exception(self.engine->health().error());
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
             nb::arg("wire") = nb::none());
  module.def("run_batch", run_batch, nb::arg("communicator"), nb::arg("collective"),
             nb::arg("inputs"), nb::arg("outputs"), nb::arg("async_op"), nb::arg("op") = "sum",
             nb::arg("factor") = nb::none(), nb::arg("root") = 0);
  bind_torch_methods(module);
  module.def("set_timeout", [](PyCommunicator& self, handle timeout) {
    self.engine->health().set_timeout(to_timeout(timeout).value());
  });
  module.def("abort", [](PyCommunicator& self) {
    without_gil([&] { self.engine->abort("aborted the group"); });
  });
  module.def("fault", fault);
  module.def("hosts", [](const PyCommunicator& self) { return self.engine->roster().hosts; });
}

}  // namespace closeranks::python
