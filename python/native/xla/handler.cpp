#include "xla/handler.hpp"

#include <algorithm>
#include <stdexcept>

#include "calls/py_communicator.hpp"
#include "xla/call_scope.hpp"
#include "xla/plan.hpp"
#include "xla/signals.hpp"

namespace closeranks::python {
namespace {

// XLA computes on as many threads as there are cores. A call that held one for as long as its peers
// are late could keep another Python thread's program from reaching the call that they wait for.
constexpr Seconds kLongestHold{0.002};
// Beside a call of this size a new thread costs little, and only a blocking call gets the copy
// threads.
constexpr std::size_t kLargeCallBytes = 4 << 20;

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
  require_known_abi(frame.struct_size >= offsetof(xla::CallFrame, future) &&
                        frame.api->struct_size >= sizeof(xla::Api) &&
                        frame.args.struct_size == sizeof(frame.args) &&
                        frame.rets.struct_size == sizeof(frame.rets) && frame.attrs.size == 1 &&
                        frame.attrs.types[0] == xla::kArrayAttribute,
                    *frame.api);
  const auto& words = *static_cast<const xla::ArrayAttribute*>(frame.attrs.attrs[0]);
  require_known_abi(words.dtype == xla::kInt64, *frame.api);
  return XlaPlan::decode({static_cast<const std::int64_t*>(words.data), words.size});
}

/// The exception being handled as text, which is all that XLA passes on. closeranks.jax reads it.
std::string describe_failure(std::uint64_t communicator) {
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

/// For the exception being handled.
xla::Error* current_error(const xla::Api& api, std::uint64_t communicator) {
  const std::string message = describe_failure(communicator);
  xla::ErrorArguments arguments{offsetof(xla::ErrorArguments, errc) + sizeof(int), nullptr,
                                message.c_str(), xla::kAborted};
  return api.create_error(&arguments);
}

/// A call on XLA's buffers, which stay alive until the handler returns or its future is set.
class HandledCall {
 public:
  HandledCall(XlaPlan plan, const xla::CallFrame& frame)
      : plan_(std::move(plan)),
        comm_(plan_.communicator),
        call_(plan_.call(array_in(frame.args, *frame.api), array_in(frame.rets, *frame.api))) {}

  /// Whether the call ends within kLongestHold.
  bool ends_soon() {
    const Array& output = call_.output.whole();
    // The first barrier with a table blocks in any mode.
    if (plan_.elastic_table || output.count() * output.item_size() >= kLargeCallBytes) return false;
    started_ = comm_->run(std::move(call_), Mode::async);
    return started_->wait(kLongestHold);
  }

  void finish() {
    if (started_) {
      started_->wait();
    } else if (plan_.elastic_table) {
      comm_->elastic_barrier(*plan_.elastic_table, plan_.timeout, Mode::blocking);
    } else {
      comm_->run(std::move(call_), Mode::blocking);
    }
  }

 private:
  Array array_in(const xla::Buffers& buffers, const xla::Api& api) const {
    // The first buffer of the inputs and of the outputs is the token that orders the calls. A
    // barrier's other buffers only pass through.
    if (buffers.size < 2 || plan_.collective == internal::Collective::barrier) return {};
    const xla::Buffer& buffer = *buffers.buffers[1];
    require_known_abi(buffer.struct_size >= sizeof(buffer), api);
    return internal::row_major(buffer.data, plan_.item,
                               {buffer.dims, static_cast<std::size_t>(buffer.rank)});
  }

  XlaPlan plan_;
  XlaCallScope comm_;
  internal::Call call_;
  std::optional<Work> started_;
};

/// Returns a future, which a new thread sets once the call has ended.
xla::Future* finish_in_background(std::shared_ptr<HandledCall> call, std::uint64_t communicator,
                                  const xla::Api& api) {
  xla::FutureArguments arguments{sizeof(arguments)};
  require_known_abi(api.create_future(&arguments) == nullptr, api);
  auto finish = [call = std::move(call), communicator, arguments, &api]() mutable {
    try {
      std::exchange(call, nullptr)->finish();
    } catch (const std::exception&) {
      arguments.error = current_error(api, communicator);
    }
    (arguments.error == nullptr ? api.finish_future : api.fail_future)(&arguments);
  };
  try {
    internal::start_thread("cr-xla", finish).detach();
  } catch (const std::exception&) {
    // The call may be under way, and XLA must not free its buffers.
    finish();
  }
  return arguments.future;
}

}  // namespace

xla::Error* handle_xla_call(xla::CallFrame* frame) {
  std::uint64_t communicator = 0;
  try {
    const xla::Extension* extension = frame->extension_start;
    if (extension != nullptr && extension->type == xla::kMetadataExtension) {
      describe_handler(*reinterpret_cast<const xla::MetadataExtension*>(extension), *frame->api);
      return nullptr;
    }
    XlaPlan plan = plan_in(*frame);
    communicator = plan.communicator;
    auto call = std::make_shared<HandledCall>(std::move(plan), *frame);
    // XLA runs a cheap program on the Python thread that called it, which may wait, and which sees
    // Ctrl-C only while it waits in our call.
    if (!xla_threads_are_shared || PyGILState_GetThisThreadState() != nullptr) {
      call->finish();
    } else if (!call->ends_soon()) {
      frame->future = finish_in_background(std::move(call), communicator, *frame->api);
    }
    return nullptr;
  } catch (const std::exception&) {
    return current_error(*frame->api, communicator);
  }
}

}  // namespace closeranks::python
