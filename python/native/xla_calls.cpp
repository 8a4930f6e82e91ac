// What closeranks.jax needs: a call is planned while JAX traces, and run by a handler that XLA
// calls.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "arguments.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"
#include "bindings.hpp"
#include "collectives/validate.hpp"
#include "gil.hpp"
#include "xla_abi.hpp"
#include "xla_plan.hpp"
#include "xla_signals.hpp"

namespace closeranks::python {
namespace {

using Words = std::vector<std::int64_t>;

Words planned_shape(const XlaPlan& plan, Words shape, int rank, int size) {
  const internal::Traits& traits = internal::traits_of(plan.collective);
  const bool cuts = traits.input == internal::Form::pieces;
  const bool joins = traits.output == internal::Form::pieces;
  if (!cuts && !joins) return shape;
  std::int64_t& extent = shape[internal::validate_dim(plan.dim, static_cast<int>(shape.size()))];
  if (!plan.output_splits.empty()) {
    extent = std::reduce(plan.output_splits.begin(), plan.output_splits.end());
  } else if (!cuts) {
    extent *= size;
  } else if (!joins) {
    extent = plan.input_splits.empty() ? extent / size : plan.input_splits[rank];
  }
  return shape;
}

/// Checks a closeranks.jax._primitive.Call, and returns its encoded plan and its output's shape.
std::pair<Words, Words> plan_xla_call(nb::handle call, const Words& shape, const std::string& dtype,
                                      std::size_t item_size) {
  XlaPlan plan;
  plan.communicator = to_integer(call.attr("communicator"), "the communicator's number");
  const XlaCommunicator engine(plan.communicator);
  const int size = engine->size();
  plan.collective = nb::cast<internal::Collective>(call.attr("collective"));
  plan.item = {internal::dtype_named(dtype),
               static_cast<std::uint32_t>(internal::hash_text(dtype.c_str())), item_size};
  plan.reduction = to_reduction(call.attr("op"), call.attr("factor"));
  plan.wire = to_wire(call.attr("wire"));
  plan.dim = to_int(call.attr("dim"), "dim");
  plan.root = to_int(call.attr("root"), "root");
  plan.timeout = to_timeout(call.attr("timeout"));
  plan.input_splits = to_splits(call.attr("input_splits"), size, "splits");
  plan.output_splits = to_splits(call.attr("output_splits"), size, "splits");
  const nb::object table = call.attr("elastic_info");
  if (!table.is_none()) plan.elastic_table = to_ints(table, "elastic_info");

  const Words output = planned_shape(plan, shape, engine->rank(), size);
  std::max_align_t never_read;
  internal::validate(plan.call(plan.view(&never_read, shape), plan.view(&never_read, output)),
                     engine->rank(), size);
  return {plan.encode(), output};
}

void require_known_abi(bool known, const xla::Api& api) {
  if (known && api.api_version.major_version == xla::kMajorVersion) return;
  throw Error(internal::concat("this jaxlib's FFI, version ", api.api_version.major_version, ".",
                               api.api_version.minor_version, ", does not fit version ",
                               xla::kMajorVersion, ".", xla::kMinorVersion));
}

/// XLA asks this once, when the handler is registered.
void describe_handler(const xla::MetadataExtension& extension, const xla::Api& api) {
  require_known_abi(extension.extension_base.struct_size >= sizeof(extension) &&
                        extension.metadata->struct_size > offsetof(xla::Metadata, traits),
                    api);
  // XLA refuses a handler that is newer than itself, and minor versions only append fields.
  const int minor = std::min(xla::kMinorVersion, api.api_version.minor_version);
  extension.metadata->api_version = {sizeof(xla::Version), nullptr, xla::kMajorVersion, minor};
  extension.metadata->traits = 0;
}

XlaPlan plan_in(const xla::CallFrame& frame) {
  require_known_abi(frame.struct_size >= sizeof(frame) &&
                        frame.args.struct_size == sizeof(frame.args) &&
                        frame.rets.struct_size == sizeof(frame.rets) && frame.attrs.size == 1 &&
                        frame.attrs.types[0] == xla::kArrayAttribute,
                    *frame.api);
  const auto& words = *static_cast<const xla::ArrayAttribute*>(frame.attrs.attrs[0]);
  require_known_abi(words.dtype == xla::kInt64, *frame.api);
  return XlaPlan::decode({static_cast<const std::int64_t*>(words.data), words.size});
}

void run_plan(const XlaPlan& plan, const xla::CallFrame& frame) {
  const XlaCommunicator engine(plan.communicator);
  if (plan.elastic_table) {
    engine->tables().barrier(*plan.elastic_table, plan.timeout, Mode::blocking);
    return;
  }
  // The first buffer of each side is the token that orders the calls.
  const auto array_in = [&](const xla::Buffers& side) {
    if (side.size < 2) return Array();
    const xla::Buffer& buffer = *side.buffers[1];
    require_known_abi(buffer.struct_size >= sizeof(buffer), *frame.api);
    return plan.view(buffer.data, {buffer.dims, static_cast<std::size_t>(buffer.rank)});
  };
  engine->run(plan.call(array_in(frame.args), array_in(frame.rets)), Mode::blocking);
}

/// The exception being handled as text, which is all that XLA passes on. closeranks.jax reads it.
std::string describe_failure(std::int64_t communicator) {
  const auto text = [&](const char* type, const std::vector<int>& members, std::string what) {
    // A long message from another rank may have been cut in the middle of a character.
    std::ranges::replace_if(
        what, [](unsigned char byte) { return byte > 127; }, '?');
    return internal::concat("closeranks: ", what, " (", type, ", members [",
                            internal::join(members), "], communicator ", communicator, ")");
  };
  try {
    throw;
  } catch (const Error& error) {
    return text(class_name(error), error.members(), error.what());
  } catch (const TypeError& error) {
    return text("TypeError", {}, error.what());
  } catch (const std::invalid_argument& error) {
    return text("ValueError", {}, error.what());
  } catch (const nb::python_error& error) {
    raise_later(error);
    return text("Error", {}, "the call was interrupted");
  } catch (const std::exception& error) {
    return text("Error", {}, error.what());
  }
}

xla::Error* handle_xla_call(xla::CallFrame* frame) {
  std::int64_t communicator = 0;
  try {
    const xla::Extension* extension = frame->extension_start;
    if (extension != nullptr && extension->type == xla::kMetadataExtension) {
      describe_handler(*reinterpret_cast<const xla::MetadataExtension*>(extension), *frame->api);
      return nullptr;
    }
    const XlaPlan plan = plan_in(*frame);
    communicator = plan.communicator;
    run_plan(plan, *frame);
    return nullptr;
  } catch (const std::exception&) {
    const std::string message = describe_failure(communicator);
    xla::ErrorArguments arguments{offsetof(xla::ErrorArguments, errc) + sizeof(int), nullptr,
                                  message.c_str(), xla::kAborted};
    return frame->api->create_error(&arguments);
  }
}

}  // namespace

void bind_xla_calls(nb::module_& module) {
  module.def("xla_handler", [] { return nb::capsule(reinterpret_cast<void*>(handle_xla_call)); });
  module.def("xla_plan", plan_xla_call);
  module.def("xla_enrol",
             [](const PyCommunicator& self) { return XlaCommunicator::enrol(self.engine); });
  module.def("xla_is_open",
             [](std::int64_t number) { return XlaCommunicator::find(number) != nullptr; });
  module.def("xla_interrupt", [] { without_gil(XlaCommunicator::interrupt_all); });
}

}  // namespace closeranks::python
