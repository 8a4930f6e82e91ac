#include "calls/work.hpp"

#include <string>

#include "calls/arguments.hpp"
#include "support/objects.hpp"

namespace closeranks::python {

PyWork::PyWork(Work work, CallState call_state, Yields yields)
    : work_(std::move(work)), call_state_(std::move(call_state)), yields_(yields) {
  call_state_.refs.lend_to(work_);
  release_ended_refs();
}

void PyWork::release_refs() {
  // Releasing an array can run Python code that comes back here.
  if (work_.done()) std::exchange(call_state_.refs, {});
}

nb::object PyWork::wait(nb::handle timeout) {
  const auto limit = to_timeout(timeout);
  try {
    const WithoutGil unlocked;
    if (!limit) {
      work_.wait();
    } else if (!work_.wait(*limit)) {
      throw internal::still_waiting(work_, *limit);
    }
  } catch (const Error&) {
    release_refs();
    throw;
  }
  release_refs();
  if (call_state_.verify != nullptr) call_state_.verify(call_state_.output.buffer);
  return yields_ == Yields::source ? nb::int_(work_.source()) : output();
}

nb::object result_or_work(Work work, CallState call_state, Mode mode) {
  if (mode == Mode::async) return nb::cast(PyWork(std::move(work), std::move(call_state)));
  release_ended_refs();
  return call_state.result();
}

void reject_current(const CommHandle& comm, internal::Collective collective, Mode mode) {
  const auto give_up = [&] { without_gil([&] { comm.abort("was interrupted"); }); };
  std::string reason;
  try {
    throw;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) return give_up();
    try {
      reason = reason_of(error.value());
    } catch (const nb::python_error&) {
      give_up();
      throw;
    }
  } catch (const std::bad_alloc&) {
    reason = "out of memory";
  } catch (const std::exception& error) {
    reason = error.what();
  }
  const WithoutGil unlocked;
  comm.run_rejected(collective, reason, mode);
}

Mode to_mode_in_turn(const CommHandle& comm, internal::Collective collective, nb::handle async_op) {
  try {
    return to_mode(async_op);
  } catch (const std::exception&) {
    follow_jitted_calls(comm);
    reject_current(comm, collective, Mode::blocking);
    throw;
  }
}

void reject_signature(const CommHandle& comm, internal::Collective collective, const nb::args& args,
                      const nb::kwargs& keywords) {
  const Mode mode = keywords.contains("async_op")
                        ? to_mode_in_turn(comm, collective, keywords["async_op"])
                        : Mode::blocking;
  CallState nothing;
  prepare_in_turn(comm, collective, mode, nothing, [&] {
    throw TypeError(internal::concat(
        internal::traits_of(collective).name, "() cannot be called with ", args.size(),
        " positional arguments and the keywords ", text_of(keywords.keys())));
  });
}

void bind_work(nb::module_& module) {
  nb::class_<PyWork>(module, "Work", "A call that goes on in the background.", nb::is_generic())
      .def("wait", &PyWork::wait, nb::arg("timeout") = nb::none(),
           "Wait for the call and return what its blocking form returns. If `timeout` seconds "
           "pass first, raise Timeout; the call goes on and nothing breaks.")
      .def("done", &PyWork::done, "Whether the call has ended, well or badly.")
      .def_prop_ro("output", &PyWork::output,
                   "The output array. Its values are valid once wait() has returned.")
      .attr("__module__") = "closeranks";
}

}  // namespace closeranks::python
