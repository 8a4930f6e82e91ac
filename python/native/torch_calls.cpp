// What the torch backend needs beyond the public API. torch compares sizes by count and not by
// shape, brings its own outputs, and passes pieces as lists.

#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "arguments.hpp"
#include "base/text.hpp"
#include "bindings.hpp"
#include "collectives/validate.hpp"
#include "work.hpp"

namespace closeranks::python {
namespace {

using internal::Call;
using internal::Collective;
using Use = Loans::Use;
using nb::handle;

/// torch counts splits in rows, and an empty list means equal ones.
std::vector<std::int64_t> splits_in_elements(const Array& array, handle row_splits, int size) {
  const std::int64_t rows = array.axes().empty() ? 1 : array.axes()[0].extent;
  std::vector<std::int64_t> splits;
  if (nb::len(row_splits) != 0) splits = to_splits(row_splits, size, "splits");
  internal::validate_pieces(Pieces(array, 0, splits), size, "tensor");
  for (std::int64_t& split : splits) {
    if (rows != 0) split *= static_cast<std::int64_t>(array.count()) / rows;
  }
  return splits;
}

Pieces borrow_side(Loans& loans, handle side, Use use, handle row_splits, int size) {
  const char* name = use == Use::read ? "the input" : "the output";
  if (side.is_none()) return {};
  if (nb::isinstance<nb::list>(side)) {
    std::vector<Array> list;
    for (const handle tensor : side) list.push_back(loans.borrow(tensor, use, name).flattened());
    return Pieces::of(std::move(list));
  }
  const Array array = loans.borrow(side, use, name);
  if (row_splits.is_none()) return array.flattened();
  return {array.flattened(), 0, splits_in_elements(array, row_splits, size)};
}

nb::object run_flat(PyCommunicator& self, Collective collective, handle input, handle output,
                    handle async_op, handle op, handle factor, handle root, handle input_splits,
                    handle output_splits, handle wire) {
  return run_collective(self, collective, to_mode(async_op), [&](Call& call, Held& held) {
    const int size = self.engine->size();
    call.reduction = to_reduction(op, factor);
    call.root = to_int(root, "the root");
    call.wire = to_wire(wire);
    call.output = borrow_side(held.loans, output, Use::write, output_splits, size);
    call.input = input.is(output) && input_splits.is_none()
                     ? call.output
                     : borrow_side(held.loans, input, Use::read, input_splits, size);
  });
}

nb::object run_batch(PyCommunicator& self, Collective collective, const nb::list& inputs,
                     const nb::list& outputs, handle async_op, handle op, handle factor,
                     handle root) {
  const Mode mode = to_mode(async_op);
  std::vector<Call> calls;
  Held held;
  prepare_in_turn(*self.engine, collective, mode, held, [&] {
    if (inputs.size() != outputs.size()) {
      throw std::invalid_argument(
          internal::concat("got ", inputs.size(), " inputs but ", outputs.size(), " outputs"));
    }
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      calls.push_back({collective, borrow_side(held.loans, inputs[index], Use::read, nb::none(), 0),
                       borrow_side(held.loans, outputs[index], Use::write, nb::none(), 0),
                       to_reduction(op, factor), to_int(root, "the root")});
    }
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
