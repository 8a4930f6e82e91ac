#include "calls/xla_order.hpp"

#include "support/gil.hpp"

namespace closeranks::python {

void wait_for_jitted_calls(const CommHandle& comm, JittedFailure failure) {
  // A forked child has none of XLA's threads, and the call itself will be refused.
  if (comm.inherited()) return;
  try {
    jitted_calls_waiter(comm.serial_number(), failure == JittedFailure::raise);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) without_gil([&] { comm.abort("was interrupted"); });
    throw;
  }
}

}  // namespace closeranks::python
