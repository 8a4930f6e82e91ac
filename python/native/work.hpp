#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <utility>

#include "arrays.hpp"
#include "bindings.hpp"
#include "gil.hpp"
#include "xla_order.hpp"

namespace closeranks::python {

/// The Python side of a call: what it borrows, and what it gives back.
struct Held {
  Loans loans;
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

  PyWork(Work work, Held held, Yields yields = Yields::output);
  PyWork(PyWork&&) = default;

  nb::object wait(nb::handle timeout);
  const Work& request() const { return work_; }
  bool done() const { return work_.done(); }
  nb::object output() const { return held_.result(); }

 private:
  void return_loans();

  Work work_;
  Held held_;
  Yields yields_;
};

/// The result of a blocking call, or the Work of an asynchronous one.
nb::object conclude(Work work, Held held, Mode mode);

/// Takes the turn of the call whose preparation threw the exception that is being handled.
void reject_current(internal::Engine& engine, internal::Collective collective, Mode mode);

/// As to_mode(), but a bad `async_op` takes its turn, as a blocking call.
Mode to_mode_in_turn(internal::Engine& engine, internal::Collective collective,
                     nb::handle async_op);

/// For a last overload: a call whose arguments fit no signature takes its turn, and throws.
void reject_signature(internal::Engine& engine, internal::Collective collective,
                      const nb::args& args, const nb::kwargs& keywords);

/// Runs prepare(), which borrows into `held`. If that throws, the call still takes its turn.
template <class Prepare>
void prepare_in_turn(internal::Engine& engine, internal::Collective collective, Mode mode,
                     Held& held, Prepare&& prepare) {
  follow_jitted_calls(engine);
  try {
    prepare();
    if (mode == Mode::async) held.loans.hold_storages();
  } catch (const std::exception&) {
    reject_current(engine, collective, mode);
    throw;
  }
}

/// Runs the collective that prepare(call, held) describes.
template <class Prepare>
nb::object run_collective(PyCommunicator& self, internal::Collective collective, Mode mode,
                          Prepare&& prepare) {
  internal::Call call{.collective = collective, .context = self.context};
  Held held;
  prepare_in_turn(*self.engine, collective, mode, held, [&] { prepare(call, held); });
  Work work = without_gil([&] { return self.engine->run(std::move(call), mode); });
  return conclude(std::move(work), std::move(held), mode);
}

template <class Prepare>
nb::object run_collective(PyCommunicator& self, internal::Collective collective,
                          nb::handle async_op, Prepare&& prepare) {
  return run_collective(self, collective, to_mode_in_turn(*self.engine, collective, async_op),
                        std::forward<Prepare>(prepare));
}

}  // namespace closeranks::python
