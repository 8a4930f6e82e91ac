// comm.stats(), and what `closeranks status` and `closeranks trace` call.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "calls/py_communicator.hpp"
#include "support/gil.hpp"

namespace closeranks::python {
namespace {

nb::dict stats_of(const PyCommunicator& self) {
  const Stats stats = self.core.stats();
  nb::dict result;
  result["calls"] = stats.calls;
  result["bytes"] = stats.bytes;
  result["waited"] = stats.waited.count();
  return result;
}

// Bytes, since a command line need not be text.
nb::tuple ask_jobs(const std::vector<int>& pids, bool with_calls) {
  internal::Answers answers = without_gil([&] { return internal::ask_processes(pids); });
  nb::list jobs;
  for (const std::string& text : internal::describe_jobs(std::move(answers.own), with_calls)) {
    jobs.append(nb::bytes(text.data(), text.size()));
  }
  return nb::make_tuple(jobs, answers.of_other_users);
}

}  // namespace

void bind_diagnostics(nb::module_& module) {
  using internal::Tracer;
  nb::borrow<nb::class_<PyCommunicator>>(nb::type<PyCommunicator>())
      .def("stats", stats_of,
           "Return what this rank has done on this communicator: the 'calls' that it has begun, "
           "their 'bytes', and the seconds that it has 'waited' for other ranks.");
  module.def("last_algorithm", [](const PyCommunicator& self) {
    return std::string(name_of(without_gil([&] { return self.core.last_algorithm(); })));
  });
  module.def("ask_jobs", ask_jobs);
  module.attr("TRACER_VARIABLE") = internal::kTracerVariable;
  nb::class_<Tracer>(module, "Tracer")
      .def("__init__",
           [](Tracer* self, const nb::bytes& path, std::uint64_t most_spans) {
             new (self) Tracer({path.c_str(), path.size()}, most_spans);
           })
      .def_prop_ro("name", &Tracer::name)
      .def("run", &Tracer::run);
}

}  // namespace closeranks::python
