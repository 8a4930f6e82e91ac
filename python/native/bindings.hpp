#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "communicator/engine.hpp"

namespace closeranks::python {

namespace nb = nanobind;

/// closeranks.Communicator. Dropping it never blocks: pending calls keep the engine alive.
struct PyCommunicator {
  std::shared_ptr<internal::Engine> engine;
};

void bind_communicator(nb::module_& module);
void bind_cpus(nb::module_& module);
void bind_joining(nb::module_& module);
void bind_torch_calls(nb::module_& module);
void bind_work(nb::module_& module);

/// The closeranks.Error of the matching class.
nb::object to_python(const Error& error);

}  // namespace closeranks::python
