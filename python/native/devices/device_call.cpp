#include "devices/device_call.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "calls/arguments.hpp"
#include "calls/work.hpp"

namespace closeranks::python {
namespace {

using Extents = std::vector<std::int64_t>;
/// An array's shape, the name of its dtype, and the bytes of an element.
using TensorMeta = std::tuple<Extents, std::string, std::size_t>;

Array shape_only(const TensorMeta& meta) {
  const auto& [shape, dtype, item_size] = meta;
  return internal::shape_only(internal::item_type_named(dtype, item_size), shape);
}

/// The array that `meta` describes, in the memory of `bytes`.
Array view_as(const Array& bytes, const TensorMeta& meta) {
  const Array wanted = shape_only(meta);
  if (!bytes.contiguous() || bytes.count() != wanted.count() * wanted.item_size()) {
    throw std::invalid_argument("the host copy does not have the array's size");
  }
  return internal::row_major(const_cast<void*>(bytes.data()), internal::ItemType::of(wanted),
                             std::get<0>(meta));
}

class DeviceCall {
 public:
  /// Throws for whatever would make the same call on host memory throw.
  DeviceCall(const PyCommunicator& communicator, internal::Collective collective,
             std::string device, TensorMeta x, const std::optional<TensorMeta>& out,
             const nb::dict& options)
      : collective(collective),
        input(std::move(x)),
        output(input),
        check_(std::make_shared<internal::ShapeCheck>(std::move(device))) {
    const CommHandle& comm = communicator.core;
    wire = to_wire(options["wire"]);
    if (options.contains("op")) reduction = to_reduction(options["op"], options["factor"]);
    if (options.contains("root")) root = to_int(options["root"], "root");
    if (options.contains("dim")) cut(options, comm.rank(), comm.size());
    if (out) take_output(*out);
    comm.validate(without_memory());
  }

  /// Takes the call's turn and compares it with the other ranks', but moves nothing.
  nb::object check(PyCommunicator& communicator, bool async_op) const {
    const Mode mode = async_op ? Mode::async : Mode::blocking;
    follow_jitted_calls(communicator.core);
    Work work = without_gil([&] { return communicator.core.run(without_memory(), mode); });
    return result_or_work(std::move(work), {}, mode);
  }

  /// Starts the call on host copies of the arrays' bytes.
  nb::object start_staged(PyCommunicator& communicator, nb::handle from, nb::handle to) const {
    return run_collective(
        communicator, collective, Mode::async, [&](internal::Call& call, CallState& call_state) {
          call = over(view_as(call_state.refs.borrow(from, BufferRefs::Use::read, "x"), input),
                      view_as(call_state.refs.borrow(to, BufferRefs::Use::write, "out"), output));
        });
  }

  std::uint64_t largest_piece() const { return check_->largest_piece() / std::get<2>(input); }

  internal::Collective collective;
  TensorMeta input;
  TensorMeta output;
  Reduction reduction;
  Wire wire = Wire::none;
  int root = 0;
  int dim = 0;
  /// Each rank's extent along dim, if the input or the output consists of pieces.
  Extents sent;
  Extents received;

 private:
  void cut(const nb::dict& options, int rank, int size) {
    using internal::Collective;
    Extents& shape = std::get<0>(input);
    if (shape.empty()) shape = {1};
    dim = internal::validate_dim(to_int(options["dim"], "dim"), static_cast<int>(shape.size()));
    const bool exchanging = collective == Collective::all_to_all;
    Extents splits = to_splits(options["splits"], size, exchanging ? "send_splits" : "splits");
    if (collective == Collective::all_gather) {
      received = splits.empty() ? Extents(size, shape[dim]) : splits;
    } else {
      internal::validate_pieces({shape_only(input), dim, splits}, size, "input");
      sent = splits.empty() ? Extents(size, shape[dim] / size) : splits;
    }
    if (exchanging) {
      received = to_splits(options["recv_splits"], size, "recv_splits");
      if (received.empty()) {
        internal::validate_pieces({shape_only(input), dim}, size, "output");
        received.assign(size, shape[dim] / size);
      }
    }
    output = input;
    std::get<0>(output) =
        internal::output_shape(collective, shape, dim, sent, received, rank, size);
  }

  void take_output(const TensorMeta& out) {
    const Extents& shape = std::get<0>(out);
    const Extents& wanted = std::get<0>(output);
    const bool as_scalar = shape.empty() && wanted == Extents{1} && !sent.empty();
    if (shape != wanted && !as_scalar) {
      throw std::invalid_argument(internal::concat("the result has shape ",
                                                   internal::shape_text(wanted), " but out has ",
                                                   internal::shape_text(shape)));
    }
    output = {wanted, std::get<1>(out), std::get<2>(out)};
  }

  internal::Call over(const Array& from, const Array& to) const {
    return {collective, Pieces(from, dim, sent), Pieces(to, dim, received), reduction, root, {},
            wire};
  }

  internal::Call without_memory() const {
    internal::Call call = over(shape_only(input), shape_only(output));
    call.custom = check_;
    return call;
  }

  std::shared_ptr<internal::ShapeCheck> check_;
};

}  // namespace

void bind_device_call(nb::module_& module) {
  using Self = DeviceCall;
  nb::class_<Self>(module, "DeviceCall")
      .def(nb::init<const PyCommunicator&, internal::Collective, std::string, TensorMeta,
                    const std::optional<TensorMeta>&, const nb::dict&>(),
           nb::arg("communicator"), nb::arg("collective"), nb::arg("device"), nb::arg("x"),
           nb::arg("out").none(), nb::arg("options"))
      .def("check", &Self::check)
      .def("start_staged", &Self::start_staged)
      .def_prop_ro("largest_piece", &Self::largest_piece)
      .def_prop_ro("name",
                   [](const Self& self) { return internal::traits_of(self.collective).name; })
      .def_prop_ro("dtype", [](const Self& self) { return std::get<1>(self.input); })
      .def_prop_ro("item_size", [](const Self& self) { return std::get<2>(self.input); })
      .def_prop_ro("input_shape", [](const Self& self) { return std::get<0>(self.input); })
      .def_prop_ro("output_shape", [](const Self& self) { return std::get<0>(self.output); })
      .def_prop_ro("op", [](const Self& self) { return internal::name_of(self.reduction.op); })
      .def_prop_ro("factor", [](const Self& self) { return self.reduction.factor; })
      .def_prop_ro("wire", [](const Self& self) { return internal::name_of(self.wire); })
      .def_ro("root", &Self::root)
      .def_ro("dim", &Self::dim)
      .def_ro("sent", &Self::sent)
      .def_ro("received", &Self::received);
}

}  // namespace closeranks::python
