#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>
#include <system_error>

#include "calls/py_communicator.hpp"
#include "closeranks/errors.hpp"
#include "devices/dispatch.hpp"
#include "support/objects.hpp"

namespace closeranks::python {
namespace {

void raise_as(PyObject* type, const std::exception& error) {
  PyErr_SetObject(type, to_str(error.what()).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) try {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object raised = to_python(error);
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  } catch (const TypeError& error) {
    raise_as(PyExc_TypeError, error);
  } catch (const std::invalid_argument& error) {
    raise_as(PyExc_ValueError, error);
  } catch (const std::system_error& error) {
    raise_as(PyExc_RuntimeError, error);
  }
} catch (nb::python_error& error) {
  // Making the exception runs Python code, and so the handler of any signal that is pending.
  error.restore();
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
  return nb::module_::import_("closeranks._errors")
      .attr(class_name(error))(to_str(error.what()), error.members());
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
