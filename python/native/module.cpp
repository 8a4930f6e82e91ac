#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "base/patience.hpp"
#include "bindings.hpp"
#include "closeranks/errors.hpp"
#include "devices.hpp"

namespace closeranks::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object raised = to_python(error);
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

// Python runs signal handlers on the main thread only, so the others have no need of the GIL.
void run_signal_handlers() {
  if (syscall(SYS_gettid) != getpid()) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

const char* class_name(const Error& error) {
  if (dynamic_cast<const RankFailure*>(&error) != nullptr) return "RankFailure";
  if (dynamic_cast<const Timeout*>(&error) != nullptr) return "Timeout";
  if (dynamic_cast<const Mismatch*>(&error) != nullptr) return "Mismatch";
  if (dynamic_cast<const Evicted*>(&error) != nullptr) return "Evicted";
  return "Error";
}

nb::object to_python(const Error& error) {
  // A long message from another rank may have been cut in the middle of a character.
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "replace"));
  return nb::module_::import_("closeranks._errors")
      .attr(class_name(error))(message, error.members());
}

}  // namespace closeranks::python

NB_MODULE(_native, module) {
  using namespace closeranks::python;
  // Daemon threads and pending calls rightly hold objects until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  closeranks::internal::set_interrupt_check(run_signal_handlers);
  module.attr("__version__") = CLOSERANKS_VERSION;
  bind_work(module);
  bind_communicator(module);
  bind_cpus(module);
  bind_diagnostics(module);
  bind_formats(module);
  bind_experts(module);
  bind_joining(module);
  bind_mesh(module);
  bind_platform(module);
  bind_torch_calls(module);
  bind_xla_groups(module);
  bind_xla_calls(module);
  bind_devices(module);
}
