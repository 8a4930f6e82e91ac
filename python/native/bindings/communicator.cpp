#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "calls/work.hpp"
#include "devices/dispatch.hpp"

namespace closeranks::python {
namespace {

using internal::Call;
using internal::Collective;
using internal::concat;
using Shape = std::vector<std::int64_t>;
using Splits = std::vector<std::int64_t>;
using Use = BufferRefs::Use;
using nb::handle;

/// The caller's `out` if there is one, else a new array like `x`, of the shape that shape() gives.
template <class ShapeOf>
Array provide_output(CallState& call_state, handle out, handle x, const Array& input,
                     ShapeOf&& shape) {
  call_state.output = out.is_none() ? allocate_like(x, input, shape()) : NewArray{nb::borrow(out)};
  return call_state.refs.borrow(call_state.output.buffer, out.is_none() ? Use::fill : Use::write,
                                "out");
}

void prepare_same_shape(Call& call, CallState& call_state, handle x, handle out,
                        bool has_output = true) {
  if (out.is(x) && has_output) {
    call_state.output = {nb::borrow(x)};
    call.input = call.output = call_state.refs.borrow(x, Use::write, "x");
    return;
  }
  call.input = call_state.refs.borrow(x, Use::read, "x");
  if (!has_output) return;
  const Array& input = call.input.whole();
  call.output = provide_output(call_state, out, x, input, [&] { return shape_of(input); });
  const auto extent = &Array::Axis::extent;
  if (!std::ranges::equal(input.axes(), call.output.whole().axes(), {}, extent, extent)) {
    throw std::invalid_argument(concat("x has shape ", internal::shape_text(shape_of(input)),
                                       " but out has ",
                                       internal::shape_text(shape_of(call.output.whole()))));
  }
}

/// A 0-d input counts as 1-d.
Shape output_shape_of(const Call& call, const CommHandle& comm, int dim,
                      const Splits& output_splits) {
  return internal::output_shape(call.collective, internal::Region(call.input.whole()).shape(), dim,
                                call.input.splits(), output_splits, comm.rank(), comm.size());
}

/// For a rank that holds only its own piece, whose dim and splits the communicator never sees.
void validate_own_piece(const Array& piece, int dim, const Splits& splits, int rank) {
  const internal::Region region(piece);
  const std::int64_t extent = region.extent(internal::validate_dim(dim, region.ndim()));
  if (splits.empty() || splits[rank] == extent) return;
  throw std::invalid_argument(concat("this rank's own piece has ", extent, " along dim ", dim,
                                     ", but its split is ", splits[rank]));
}

void prepare_gathering(Call& call, CallState& call_state, const CommHandle& comm, handle x,
                       handle dim, handle splits, handle out, bool has_output) {
  const int size = comm.size();
  const Array input = call_state.refs.borrow(x, Use::read, "x");
  call.input = input;
  const int axis = to_int(dim, "dim");
  const Splits sizes = to_splits(splits, size, "splits");
  if (!has_output) return validate_own_piece(input, axis, sizes, comm.rank());
  const auto shape = [&] { return output_shape_of(call, comm, axis, sizes); };
  call.output = Pieces(provide_output(call_state, out, x, input, shape), axis, sizes);
}

void prepare_scattering(Call& call, CallState& call_state, const CommHandle& comm, handle x,
                        handle dim, handle splits, handle out) {
  const Array input = call_state.refs.borrow(x, Use::read, "x");
  call.input = Pieces(input, to_int(dim, "dim"), to_splits(splits, comm.size(), "splits"));
  call.output = provide_output(call_state, out, x, input, [&] {
    internal::validate_pieces(call.input, comm.size(), "input");
    return output_shape_of(call, comm, call.input.dim(), {});
  });
}

nb::object all_reduce(PyCommunicator& self, handle x, handle op, handle factor, handle out,
                      handle wire, handle async_op) {
  return run_anywhere(self, Collective::all_reduce, async_op, {x, out, wire, op, factor},
                      [&](Call& call, CallState& call_state) {
                        call.wire = to_wire(wire);
                        call.reduction = to_reduction(op, factor);
                        prepare_same_shape(call, call_state, x, out);
                      });
}

nb::object reduce(PyCommunicator& self, handle x, handle root, handle op, handle factor, handle out,
                  handle async_op) {
  return run_collective(self, Collective::reduce, async_op, [&](Call& call, CallState& call_state) {
    call.root = to_int(root, "root");
    call.reduction = to_reduction(op, factor);
    prepare_same_shape(call, call_state, x, out, call.root == self.core.rank());
  });
}

nb::object broadcast(PyCommunicator& self, handle x, handle root, handle out, handle wire,
                     handle async_op) {
  return run_anywhere(
      self, Collective::broadcast, async_op, {.x = x, .out = out, .wire = wire, .root = root},
      [&](Call& call, CallState& call_state) {
        call.wire = to_wire(wire);
        call.root = to_int(root, "root");
        const bool out_suffices = x.is_none() && !out.is_none() && call.root != self.core.rank();
        prepare_same_shape(call, call_state, out_suffices ? out : x, out);
      });
}

nb::object all_gather(PyCommunicator& self, handle x, handle dim, handle splits, handle out,
                      handle wire, handle async_op) {
  return run_anywhere(self, Collective::all_gather, async_op,
                      {.x = x, .out = out, .wire = wire, .dim = dim, .splits = splits},
                      [&](Call& call, CallState& call_state) {
                        call.wire = to_wire(wire);
                        prepare_gathering(call, call_state, self.core, x, dim, splits, out, true);
                      });
}

nb::object gather(PyCommunicator& self, handle x, handle root, handle dim, handle splits,
                  handle out, handle async_op) {
  return run_collective(self, Collective::gather, async_op, [&](Call& call, CallState& call_state) {
    call.root = to_int(root, "root");
    prepare_gathering(call, call_state, self.core, x, dim, splits, out,
                      call.root == self.core.rank());
  });
}

nb::object scatter(PyCommunicator& self, handle x, handle root, handle dim, handle splits,
                   handle out, handle async_op) {
  return run_collective(
      self, Collective::scatter, async_op, [&](Call& call, CallState& call_state) {
        call.root = to_int(root, "root");
        if (!x.is_none() || call.root == self.core.rank()) {
          return prepare_scattering(call, call_state, self.core, x, dim, splits, out);
        }
        if (out.is_none()) {
          throw std::invalid_argument(
              "a rank other than the root must pass out, or an x like the root's");
        }
        call_state.output = {nb::borrow(out)};
        call.output = call_state.refs.borrow(out, Use::write, "out");
        validate_own_piece(call.output.whole(), to_int(dim, "dim"),
                           to_splits(splits, self.core.size(), "splits"), self.core.rank());
      });
}

nb::object reduce_scatter(PyCommunicator& self, handle x, handle op, handle dim, handle splits,
                          handle factor, handle out, handle wire, handle async_op) {
  const auto prepare = [&](Call& call, CallState& call_state) {
    call.wire = to_wire(wire);
    call.reduction = to_reduction(op, factor);
    prepare_scattering(call, call_state, self.core, x, dim, splits, out);
  };
  return run_anywhere(self, Collective::reduce_scatter, async_op,
                      {x, out, wire, op, factor, {}, dim, splits}, prepare);
}

nb::object all_to_all(PyCommunicator& self, handle x, handle dim, handle send_splits,
                      handle recv_splits, handle out, handle wire, handle async_op) {
  return run_anywhere(
      self, Collective::all_to_all, async_op,
      {x, out, wire, {}, {}, {}, dim, send_splits, recv_splits},
      [&](Call& call, CallState& call_state) {
        call.wire = to_wire(wire);
        const int size = self.core.size();
        const int axis = to_int(dim, "dim");
        const Array input = call_state.refs.borrow(x, Use::read, "x");
        call.input = Pieces(input, axis, to_splits(send_splits, size, "send_splits"));
        const Splits incoming = to_splits(recv_splits, size, "recv_splits");
        const auto shape = [&] { return output_shape_of(call, self.core, axis, incoming); };
        call.output = Pieces(provide_output(call_state, out, x, input, shape), axis, incoming);
      });
}

nb::object barrier(PyCommunicator& self, handle timeout, handle elastic_info, handle through,
                   handle async_op) {
  if (!elastic_info.is_none()) {
    const Mode mode = to_mode(async_op);
    return result_or_work(elastic_barrier(self, elastic_info, timeout, mode),
                          {{}, {nb::borrow(through)}}, mode);
  }
  return run_collective(self, Collective::barrier, async_op,
                        [&](Call& call, CallState& call_state) {
                          call.timeout = to_timeout(timeout);
                          call_state.output = {nb::borrow(through)};
                        });
}

nb::object send(PyCommunicator& self, handle x, handle destination, handle tag, handle async_op) {
  follow_jitted_calls(self.core);
  const Mode mode = to_mode(async_op);
  CallState call_state;
  const Array input = call_state.refs.borrow(x, Use::read, "x");
  if (mode == Mode::async) call_state.refs.hold_storages();
  const int peer = to_int(destination, "destination");
  const std::int64_t label = to_integer(tag, "tag");
  Work work = without_gil([&] { return self.core.send(input, peer, label, mode); });
  return result_or_work(std::move(work), std::move(call_state), mode);
}

nb::object recv(PyCommunicator& self, handle out, handle source, handle tag, handle async_op) {
  follow_jitted_calls(self.core);
  const Mode mode = to_mode(async_op);
  CallState call_state{{}, {nb::borrow(out)}};
  const Array output = call_state.refs.borrow(out, Use::write, "out");
  if (mode == Mode::async) call_state.refs.hold_storages();
  const int peer = source.is_none() ? any_source : to_int(source, "source");
  if (!source.is_none()) internal::validate_rank(peer, self.core.size(), "the source");
  const std::int64_t label = to_integer(tag, "tag");
  Work work = without_gil([&] { return self.core.recv(output, peer, label, mode); });
  if (mode == Mode::blocking) return nb::int_(work.source());
  return nb::cast(PyWork(std::move(work), std::move(call_state), PyWork::Yields::source));
}

nb::object split(PyCommunicator& self, handle color, handle key) {
  std::optional<std::int64_t> group;
  std::int64_t order = 0;
  prepare_in_turn(self.core, Collective::split, [&] {
    if (!color.is_none()) group = to_integer(color, "color");
    order = to_integer(key, "key");
  });
  auto child = without_gil([&] { return self.core.split(group, order); });
  return child ? nb::cast(PyCommunicator{std::move(child)}) : nb::none();
}

/// Lets go of the Python objects that a closed communicator and its calls have held.
void release_objects(const PyCommunicator& self) {
  const auto& latest = self.history->latest;
  if (!latest || latest == self.core) std::exchange(self.history->join_mailbox, {});
  release_ended_refs();
}

void close(PyCommunicator& self) {
  follow_jitted_calls(self.core, JittedFailure::ignore);
  release_devices(self);
  without_gil([&] { self.core.close(); });
  release_objects(self);
}

auto unfit_call(Collective collective) {
  return [collective](PyCommunicator& self, const nb::args& args, const nb::kwargs& keywords) {
    reject_signature(self.core, collective, args, keywords);
  };
}

void leave_block(PyCommunicator& self, const nb::args& exception) {
  const bool failing = !exception.empty() && !exception[0].is_none();
  if (!failing) follow_jitted_calls(self.core, JittedFailure::ignore);
  release_devices(self, failing);
  without_gil([&] { self.core.close(failing); });
  release_objects(self);
}

auto required(const char* name) { return nb::arg(name).none(); }

template <class Value = nb::object>
auto optional(const char* name, Value value = nb::none()) {
  return nb::arg(name).none() = value;
}

}  // namespace

void bind_communicator(nb::module_& module) {
  using Self = PyCommunicator;
  const auto x = required("x");
  const auto op = optional("op", "sum");
  const auto root = optional("root", 0);
  const auto dim = optional("dim", 0);
  const auto tag = optional("tag", 0);
  const auto factor = optional("factor");
  const auto splits = optional("splits");
  const auto out = optional("out");
  const auto wire = optional("wire");
  const auto async_op = optional("async_op", false);
  const nb::kw_only keywords;

  nb::class_<Self> type(module, "Communicator", "A group of ranks, from init() or split().",
                        nb::is_weak_referenceable());
  type.def_prop_ro("rank", [](const Self& self) { return self.core.rank(); })
      .def_prop_ro("size", [](const Self& self) { return self.core.size(); })
      .def_prop_ro(
          "members", [](const Self& self) { return self.core.members(); },
          "Each rank's id for life, which is its rank at launch or a newcomer's number.")
      .def_prop_ro(
          "epoch", [](const Self& self) { return self.core.epoch(); },
          "How many times the membership has changed.")
      .def_prop_ro(
          "local_rank", [](const Self& self) { return self.core.local_rank(); },
          "This rank's index among those on its host.")
      .def_prop_ro(
          "local_size", [](const Self& self) { return self.core.local_size(); },
          "How many ranks are on this host.")
      .def_prop_ro(
          "node", [](const Self& self) { return self.core.node(); },
          "This host's index, in the order of the hosts' lowest ranks.")
      .def_prop_ro(
          "nodes", [](const Self& self) { return self.core.nodes(); },
          "How many hosts the ranks are on.")
      .def("all_reduce", all_reduce, x, op, keywords, factor, out, wire, async_op,
           "Combine x over all ranks. Every rank gets the same bits; out=x works in place. With "
           "wire='e4m3', 'e5m2', 'hif8' or 'int8', floats travel in 8 bits.")
      .def("reduce", reduce, x, root, op, keywords, factor, out, async_op,
           "As all_reduce, but only the root gets the result. The others get None.")
      .def("broadcast", broadcast, x, root, keywords, out, wire, async_op,
           "Return the root's x. On other ranks x only gives the shape and dtype.")
      .def("all_gather", all_gather, x, dim, keywords, splits, out, wire, async_op,
           "Join every rank's x along dim. splits gives their extents if those differ.")
      .def("gather", gather, x, root, dim, keywords, splits, out, async_op,
           "As all_gather, but only the root gets the result. The others get None.")
      .def("scatter", scatter, x, root, dim, keywords, splits, out, async_op,
           "Cut the root's x along dim and return this rank's piece. Other ranks pass an x of "
           "the same shape and dtype, or None and out.")
      .def("reduce_scatter", reduce_scatter, x, op, dim, keywords, splits, factor, out, wire,
           async_op, "Combine x over all ranks, cut it along dim and return this rank's piece.")
      .def("all_to_all", all_to_all, x, dim, keywords, optional("send_splits"),
           optional("recv_splits"), out, wire, async_op,
           "Cut x along dim, send piece r to rank r, and join what arrives along dim.")
      .def("barrier", barrier, optional("timeout"), keywords, optional("elastic_info"),
           optional("through"), async_op,
           "Wait for all ranks, or for those in the table `elastic_info`, for `timeout` seconds "
           "if that is given. Return `through` as it is. The first call with a table blocks even "
           "if asynchronous, and a table that has failed works again only after shrink().")
      .def("send", send, x, required("destination"), tag, keywords, async_op,
           "Send x. A large message waits for its recv.")
      .def("recv", recv, required("out"), optional("source"), tag, keywords, async_op,
           "Receive into out, from any rank if source is None, and return the sender's rank.")
      .def("split", split, required("color"), optional("key", 0),
           "Form a communicator with the ranks of the same color, ordered by key. A rank whose "
           "color is None gets None.")
      .def("close", close, "Finish pending collectives and sends, cancel receives, and leave.")
      .def("__enter__", [](nb::handle_t<Self> self) { return nb::borrow(self); })
      .def("__exit__", leave_block)
      .def("__repr__",
           [](const Self& self) {
             return concat("<closeranks.Communicator rank ", self.core.rank(), " of ",
                           self.core.size(), ">");
           })
      .attr("__module__") = "closeranks";
  bind_recovery(module, type);
  for (std::size_t index = 0; index < internal::kTraits.size(); ++index) {
    const auto collective = static_cast<Collective>(index);
    if (nb::hasattr(type, internal::kTraits[index].name))
      type.def(internal::kTraits[index].name, unfit_call(collective));
  }
}

}  // namespace closeranks::python
