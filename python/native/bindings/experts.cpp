#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "calls/work.hpp"
#include "support/objects.hpp"

namespace closeranks::python {
namespace {

using internal::Collective;
using nb::handle;

/// closeranks.Experts. It follows its communicator through shrink() and grow().
struct PyExperts {
  internal::ExpertLayer& current() const {
    if (history->latest) layer->move_to(history->latest.impl());
    return *layer;
  }

  std::shared_ptr<internal::ExpertLayer> layer;
  std::shared_ptr<PyCommunicator::CommHistory> history;
  std::string purpose;  ///< The Call::purpose of this handle's dispatches, which must block.
};

/// closeranks.Batch. Its arrays are of the kind that was dispatched.
struct PyBatch {
  internal::BatchState state;
  ArrayKind kind;
  nb::object rows;
};

template <class Item>
nb::object copy_of(const PyBatch& batch, const std::vector<Item>& items,
                   std::vector<std::size_t> shape = {}) {
  const auto owner = std::make_shared<std::vector<Item>>(items);
  if (shape.empty()) shape = {items.size()};
  return batch.kind.adopt({owner, owner->data()}, dtype_of<Item>(), shape);
}

nb::object rows_of(PyBatch& batch) {
  const internal::Delivery& delivery = batch.state.finished();
  if (!batch.rows) {
    batch.rows = batch.kind.adopt(delivery.rows, delivery.dtype,
                                  {delivery.routing->rows(), delivery.hidden});
  }
  return batch.rows;
}

nb::object scales_of(const PyBatch& batch) {
  const internal::Delivery& delivery = batch.state.finished();
  if (!delivery.quantized) return nb::none();
  return copy_of(batch, delivery.scales, {delivery.routing->rows(), delivery.blocks_per_row()});
}

const PyBatch& to_batch(handle object) {
  if (nb::isinstance<PyBatch>(object)) return nb::cast<const PyBatch&>(object);
  throw TypeError(std::string("batch must be what dispatch returned, not ") + name_of_type(object));
}

void construct(PyExperts* self, const PyCommunicator& comm, handle num_experts, handle replicas,
               handle shared_experts, handle shared_expert_ranks, handle placement) {
  const int routed = to_int(num_experts, "num_experts");
  ExpertOptions options{{}, to_int(shared_experts, "shared_experts")};
  if (!replicas.is_none()) options.replicas = to_int(replicas, "replicas");
  if (!shared_expert_ranks.is_none())
    options.shared_expert_ranks = to_int(shared_expert_ranks, "shared_expert_ranks");
  if (!placement.is_none()) {
    options.placement.emplace();
    const std::size_t most = std::clamp<std::int64_t>(std::int64_t{routed} + options.shared_experts,
                                                      0, 2 * internal::kMostExperts);
    const nb::tuple lists = to_items(placement, "placement", most, [&](const std::string& count) {
      return internal::concat("the placement lists ", count, " experts, not ", most);
    });
    for (const handle ranks : lists)
      options.placement->push_back(to_ints(ranks, "an expert's placement"));
  }
  comm.core.require_open();
  new (self) PyExperts{std::make_shared<internal::ExpertLayer>(comm.core.impl(), routed, options),
                       comm.history};
}

nb::object dispatch(const PyExperts& self, handle x, handle expert_ids, handle mask, handle wire,
                    handle keep_quantized, handle drop_missing, handle async_op) {
  internal::ExpertLayer& layer = self.current();
  const Mode mode = to_mode_in_turn(layer.site().impl, Collective::dispatch, async_op);
  CallState call_state;
  Array tokens;
  Array ids;
  DispatchOptions options;
  std::optional<ArrayKind> kind;
  prepare_in_turn(layer.site().impl, Collective::dispatch, mode, call_state, [&] {
    tokens = call_state.refs.borrow(x, BufferRefs::Use::read, "x");
    ids = call_state.refs.borrow(expert_ids, BufferRefs::Use::read, "expert_ids");
    options = {
        mask.is_none() ? Array() : call_state.refs.borrow(mask, BufferRefs::Use::read, "mask"),
        to_wire(wire), to_flag(keep_quantized, "keep_quantized"),
        to_flag(drop_missing, "drop_missing")};
    kind.emplace(x, options.keep_quantized ? DType::uint8 : tokens.dtype());
  });
  internal::BatchState state =
      without_gil([&] { return layer.dispatch(tokens, ids, options, mode, self.purpose); });
  Work work = state.work;
  call_state.refs.lend_to(work);
  call_state.output = {nb::cast(PyBatch{std::move(state), *std::move(kind)})};
  call_state.verify = [](handle batch) { nb::cast<const PyBatch&>(batch).state.finished(); };
  return result_or_work(std::move(work), std::move(call_state), mode);
}

nb::object dispatch_again(const PyExperts& self, handle x, const PyBatch& batch, handle wire) {
  internal::ExpertLayer& layer = self.current();
  CallState call_state;
  Array tokens;
  Wire format = Wire::none;
  prepare_in_turn(layer.site().impl, Collective::dispatch, Mode::blocking, call_state, [&] {
    tokens = call_state.refs.borrow(x, BufferRefs::Use::read, "x");
    format = to_wire(wire);
  });
  PyBatch again{without_gil([&] { return layer.dispatch_again(tokens, batch.state, format); }),
                ArrayKind(x, tokens.dtype())};
  return rows_of(again);
}

template <class Allocate>
bool runs_out_of_memory(Allocate&& allocate) {
  try {
    allocate();
    return false;
  } catch (const std::bad_alloc&) {
    return true;
  } catch (const nb::python_error& error) {
    // torch's allocator raises a plain RuntimeError.
    const bool from_torch =
        error.matches(PyExc_RuntimeError) &&
        reason_of(error.value()).find("DefaultCPUAllocator") != std::string::npos;
    if (from_torch || error.matches(PyExc_MemoryError)) return true;
    throw;
  }
}

template <bool Backward>
nb::object combine(const PyExperts& self, handle outputs, handle batch, handle weights, handle wire,
                   handle async_op) {
  internal::ExpertLayer& layer = self.current();
  const Mode mode = to_mode_in_turn(layer.site().impl, Collective::combine, async_op);
  CallState call_state;
  internal::Combining::Arguments given{.backward = Backward};
  Wire format = Wire::none;
  prepare_in_turn(layer.site().impl, Collective::combine, mode, call_state, [&] {
    const auto tokens = static_cast<std::int64_t>(to_batch(batch).state.delivery->choices->tokens);
    const Array& rows = given.outputs =
        call_state.refs.borrow(outputs, BufferRefs::Use::read, "outputs");
    given.weights = call_state.refs.borrow(weights, BufferRefs::Use::read, "weights");
    format = to_wire(wire);
    const std::int64_t hidden = rows.axes().empty() ? 0 : rows.axes().back().extent;
    given.out_of_memory = runs_out_of_memory([&] {
      call_state.output = allocate_like(outputs, rows, {tokens, hidden});
    });
    if (given.out_of_memory) return;
    given.result =
        call_state.refs.borrow(call_state.output.buffer, BufferRefs::Use::fill, "the result");
  });
  const internal::BatchState& state = to_batch(batch).state;
  Work work = without_gil([&] { return layer.combine(std::move(given), state, format, mode); });
  return result_or_work(std::move(work), std::move(call_state), mode);
}

auto unfit_call_of_experts(Collective collective) {
  return [collective](const PyExperts& self, const nb::args& args, const nb::kwargs& keywords) {
    reject_signature(self.current().site().impl, collective, args, keywords);
  };
}

void bind_batch(nb::module_& module) {
  const auto routing = [](const PyBatch& self) { return self.state.finished().routing; };
  nb::class_<PyBatch>(module, "Batch", "The tokens that one dispatch brought to this rank.")
      .def_prop_ro("rows", rows_of, "By local expert, then source rank, then token.")
      .def_prop_ro("scales", scales_of, "With keep_quantized, one for each 128 values of a row.")
      .def_prop_ro(
          "local_experts",
          [=](const PyBatch& self) {
            const std::span<const int> experts = routing(self)->local_experts();
            return std::vector(experts.begin(), experts.end());
          },
          "The ids of this rank's experts.")
      .def_prop_ro(
          "counts", [=](const PyBatch& self) { return copy_of(self, routing(self)->counts()); },
          "How many rows each local expert has.")
      .def_prop_ro(
          "load", [=](const PyBatch& self) { return copy_of(self, routing(self)->load()); },
          "How many rows each expert has, over all ranks.")
      .def_prop_ro(
          "dropped",
          [](const PyBatch& self) {
            return copy_of(self, self.state.finished().choices->tokens_with_drops());
          },
          "This rank's tokens that lost an expert to drop_missing.")
      .attr("__module__") = "closeranks";
  module.def("without_rows", [](const PyBatch& self) {
    return PyBatch{self.state.without_rows(), self.kind};
  });
  module.def("column_of_rows",
             [=](const PyBatch& self) { return copy_of(self, routing(self)->column_of_row()); });
  module.def("dropped_choices", [](const PyBatch& self) {
    const internal::Choices& choices = *self.state.finished().choices;
    std::vector<std::uint8_t> flags(choices.tokens * choices.columns);
    for (const std::size_t index : choices.dropped) flags[index] = 1;
    return copy_of(self, flags, {choices.tokens, choices.columns});
  });
}

}  // namespace

void bind_experts(nb::module_& module) {
  bind_batch(module);
  const auto any = [](const char* name) { return nb::arg(name).none(); };
  const auto wire = any("wire") = nb::none();
  const auto async_op = any("async_op") = false;
  nb::class_<PyExperts>(
      module, "Experts",
      "Sends tokens to the ranks that hold their experts, and brings back the results.")
      .def("__init__", construct, nb::arg("comm"), any("num_experts"), nb::kw_only(),
           any("replicas") = nb::none(), any("shared_experts") = 0,
           any("shared_expert_ranks") = nb::none(), any("placement") = nb::none(),
           "`placement` lists the ranks of each expert. A newcomer passes an empty list for each, "
           "and then calls rebalance() with the others.")
      .def("dispatch", dispatch, any("x"), any("expert_ids"), nb::kw_only(),
           any("mask") = nb::none(), wire, any("keep_quantized") = false,
           any("drop_missing") = false, async_op,
           "Send each token of x to its experts, skipping ids of -1, and return this rank's Batch.")
      .def("combine", combine<false>, any("outputs"), any("batch"), any("weights"), nb::kw_only(),
           wire, async_op, "Return each token's sum of its experts' outputs times its weights.")
      .def_prop_ro(
          "placement",
          [](const PyExperts& self) { return self.current().site().placement->holders(); },
          "For each expert, the ranks that hold it.")
      .def_prop_ro(
          "local_experts",
          [](const PyExperts& self) {
            const auto [impl, placement] = self.current().site();
            const std::span<const int> own = placement->experts_on(CommHandle(impl).rank());
            return std::vector(own.begin(), own.end());
          },
          "The ids of this rank's experts.")
      .def(
          "move_to",
          [](PyExperts& self, const PyCommunicator& comm) {
            self.layer->move_to(comm.core.impl());
            self.history = comm.history;
          },
          nb::arg("comm"), "Go on with another communicator, in which members keep their experts.")
      .def(
          "rebalance",
          [](const PyExperts& self) {
            internal::ExpertLayer& layer = self.current();
            follow_jitted_calls(layer.site().impl);
            return without_gil([&] { return layer.rebalance(); });
          },
          "A collective. Restore the replicas and even out the ranks with the fewest loads, and "
          "return the experts that this rank must load.")
      .def(
          "elastic_numbering",
          [](const PyExperts& self, handle table) {
            return self.current().elastic_numbering(to_ints(table, "elastic_info"));
          },
          any("elastic_info"), "For each routed id of Ascend's numbering, the expert's id here.")
      .def("dispatch", unfit_call_of_experts(Collective::dispatch))
      .def("combine", unfit_call_of_experts(Collective::combine))
      .def("rebalance", unfit_call_of_experts(Collective::rebalance))
      .attr("__module__") = "closeranks";
  module.def("refuse", [](const PyExperts& self, Collective collective, const nb::str& text) {
    const std::string reason = reason_of(text);
    const CommHandle comm = self.current().site().impl;
    follow_jitted_calls(comm);
    without_gil([&] { comm.run_rejected(collective, reason, Mode::blocking); });
  });
  module.def("experts_with_context", [](const PyExperts& self, std::string context) {
    return PyExperts{self.layer, self.history, std::move(context)};
  });
  module.def("communicator_of", [](const PyExperts& self) {
    return PyCommunicator{self.current().site().impl, self.history};
  });
  module.def(
      "check_wire", [](handle wire) { to_wire(wire); }, any("wire"));
  module.def("dispatch_again", dispatch_again, nb::arg("experts"), any("x"), nb::arg("batch"),
             wire);
  module.def("combine_as_weighted", combine<true>, nb::arg("experts"), any("outputs"), any("batch"),
             any("weights"), wire, async_op);
}

}  // namespace closeranks::python
