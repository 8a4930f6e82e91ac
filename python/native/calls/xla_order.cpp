#include "calls/xla_order.hpp"

#include "calls/py_communicator.hpp"
#include "support/gil.hpp"
#include "xla/plan.hpp"

namespace closeranks::python {

void wait_for_jitted_calls(internal::CommunicatorImpl& impl, JittedFailure failure) {
  // A forked child has none of XLA's threads, and the call itself will be refused.
  if (impl.inherited()) return;
  try {
    jitted_calls_waiter(XlaCommunicator::number_of(impl), failure == JittedFailure::raise);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) without_gil([&] { impl.abort("was interrupted"); });
    throw;
  }
}

}  // namespace closeranks::python
