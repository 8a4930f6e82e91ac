#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <utility>

#include "arrays/arrays.hpp"
#include "calls/py_communicator.hpp"
#include "calls/xla_order.hpp"
#include "support/gil.hpp"

namespace closeranks::python {

/// The Python side of a call: what it borrows, and what it gives back.
struct CallState {
  BufferRefs refs;
  NewArray output{nb::none()};
  /// If set, throws what else the finished call has found wrong, given the output.
  void (*verify)(nb::handle) = nullptr;

  /// The output as the caller's kind of array.
  nb::object result() const {
    return output.convert ? output.convert(output.buffer) : output.buffer;
  }
};

/// closeranks.Work. If it is dropped while the call is going, the memory is kept until that ends.
class PyWork {
 public:
  enum class Yields { output, source };

  PyWork(Work work, CallState call_state, Yields yields = Yields::output);
  PyWork(PyWork&&) = default;

  nb::object wait(nb::handle timeout);
  const Work& request() const { return work_; }
  bool done() const { return work_.done(); }
  nb::object output() const { return call_state_.result(); }

 private:
  void release_refs();

  Work work_;
  CallState call_state_;
  Yields yields_;
};

/// The result of a blocking call, or the Work of an asynchronous one.
nb::object result_or_work(Work work, CallState call_state, Mode mode);

/// Takes the turn of the call whose preparation threw the exception that is being handled.
void reject_current(const CommHandle& comm, internal::Collective collective, Mode mode);

/// As to_mode(), but a bad `async_op` takes its turn, as a blocking call.
Mode to_mode_in_turn(const CommHandle& comm, internal::Collective collective, nb::handle async_op);

/// For a last overload: a call whose arguments fit no signature takes its turn, and throws.
void reject_signature(const CommHandle& comm, internal::Collective collective, const nb::args& args,
                      const nb::kwargs& keywords);

/// Runs prepare(), which borrows into `call_state`. If that throws, the call still takes its turn.
template <class Prepare>
void prepare_in_turn(const CommHandle& comm, internal::Collective collective, Mode mode,
                     CallState& call_state, Prepare&& prepare) {
  follow_jitted_calls(comm);
  try {
    prepare();
    if (mode == Mode::async) call_state.refs.hold_storages();
  } catch (const std::exception&) {
    reject_current(comm, collective, mode);
    throw;
  }
}

/// The same for a blocking call that borrows nothing.
template <class Prepare>
void prepare_in_turn(const CommHandle& comm, internal::Collective collective, Prepare&& prepare) {
  CallState nothing;
  prepare_in_turn(comm, collective, Mode::blocking, nothing, std::forward<Prepare>(prepare));
}

/// Runs the collective that prepare(call, call_state) describes.
template <class Prepare>
nb::object run_collective(PyCommunicator& self, internal::Collective collective, Mode mode,
                          Prepare&& prepare) {
  internal::Call call{.collective = collective, .purpose = self.purpose};
  CallState call_state;
  prepare_in_turn(self.core, collective, mode, call_state, [&] { prepare(call, call_state); });
  Work work = without_gil([&] { return self.core.run(std::move(call), mode); });
  return result_or_work(std::move(work), std::move(call_state), mode);
}

template <class Prepare>
nb::object run_collective(PyCommunicator& self, internal::Collective collective,
                          nb::handle async_op, Prepare&& prepare) {
  return run_collective(self, collective, to_mode_in_turn(self.core, collective, async_op),
                        std::forward<Prepare>(prepare));
}

}  // namespace closeranks::python
