#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string>

#include "api/internal.hpp"

namespace closeranks::python {

namespace nb = nanobind;
using internal::CommHandle;

/// closeranks.Communicator. Dropping it never blocks: pending calls keep the communicator alive.
struct PyCommunicator {
  /// What all epochs of a communicator share.
  struct CommHistory {
    nb::object join_mailbox;
    nb::object device_context;  ///< Set by closeranks._devices, for one epoch at a time.
    nb::object hccl;            ///< Behind hccl_comm_name(). It outlives a shrink.
    CommHandle latest;
  };

  CommHandle core;
  std::shared_ptr<CommHistory> history = std::make_shared<CommHistory>();
  std::string purpose;  ///< The Call::purpose of this handle's collectives, which must block.
};

void bind_communicator(nb::module_& module);
void bind_cpus(nb::module_& module);
void bind_diagnostics(nb::module_& module);
void bind_formats(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_joining(nb::module_& module);
void bind_mesh(nb::module_& module);
void bind_platform(nb::module_& module);
void bind_recovery(nb::module_& module, nb::class_<PyCommunicator>& type);
void bind_torch_calls(nb::module_& module);
void bind_torch_futures(nb::module_& module);
void bind_torch_methods(nb::module_& module);
void bind_work(nb::module_& module);
void bind_xla_groups(nb::module_& module);
void bind_xla_calls(nb::module_& module);

/// As Communicator::elastic_barrier.
Work elastic_barrier(PyCommunicator& self, nb::handle table, nb::handle timeout, Mode mode);

const char* class_name(const Error& error);
/// The closeranks.Error of the matching class.
nb::object to_python(const Error& error);

}  // namespace closeranks::python
