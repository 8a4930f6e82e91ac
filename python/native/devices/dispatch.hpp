#pragma once

#include <nanobind/nanobind.h>

#include <exception>

#include "calls/work.hpp"

// Hands calls on arrays that live on an accelerator to closeranks._devices.
namespace closeranks::python {

/// A collective's arguments as the caller gave them. Those that it does not take stay null.
struct GivenArguments {
  nb::handle x;
  nb::handle out;
  nb::handle wire;
  nb::handle op{};
  nb::handle factor{};
  nb::handle root{};
  nb::handle dim{};
  nb::handle splits{};
  nb::handle recv_splits{};
};

/// Not a std::exception, so that it leaves run_collective() without taking the call's turn.
struct FoundOnDevice {};

/// Throws FoundOnDevice if a call whose preparation ended in `error` has an array on a device.
void throw_if_on_device(const GivenArguments& given, const std::exception& error);
nb::object run_on_device(PyCommunicator& self, internal::Collective collective, Mode mode,
                         const GivenArguments& given);

/// As run_collective(), for a call that also takes arrays on devices. It looks for those only once
/// prepare() has refused the arguments, so calls on host memory pay nothing.
template <class Prepare>
nb::object run_anywhere(PyCommunicator& self, internal::Collective collective, nb::handle async_op,
                        const GivenArguments& given, Prepare&& prepare) {
  const Mode mode = to_mode_in_turn(self.core, collective, async_op);
  try {
    return run_collective(self, collective, mode, [&](internal::Call& call, CallState& call_state) {
      try {
        prepare(call, call_state);
      } catch (const std::exception& error) {
        throw_if_on_device(given, error);
        throw;
      }
    });
  } catch (const FoundOnDevice&) {
    return run_on_device(self, collective, mode, given);
  }
}

/// Ends the pending calls on devices, by aborting them if `failing`, and releases the backends.
void release_devices(const PyCommunicator& self, bool failing = false);

void bind_devices(nb::module_& module);

}  // namespace closeranks::python
