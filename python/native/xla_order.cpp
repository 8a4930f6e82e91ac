#include "xla_order.hpp"

#include "bindings.hpp"
#include "gil.hpp"
#include "xla_plan.hpp"

namespace closeranks::python {

void wait_for_jitted_calls(internal::Engine& engine, JittedFailure failure) {
  // A forked child has none of XLA's threads, and the call itself will be refused.
  if (engine.inherited()) return;
  try {
    jitted_calls_waiter(XlaCommunicator::number_of(engine), failure == JittedFailure::raise);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) without_gil([&] { engine.abort("was interrupted"); });
    throw;
  }
}

}  // namespace closeranks::python
