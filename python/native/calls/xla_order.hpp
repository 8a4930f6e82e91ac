#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "calls/py_communicator.hpp"

// JAX runs a jitted function in the background, where a later call from Python could overtake it.
namespace closeranks::python {

/// What a call does if a jitted function before it has failed, and so has skipped its other calls.
enum class JittedFailure : std::uint8_t { raise, ignore };

/// Set once closeranks.jax is imported, and never released.
inline nanobind::handle jitted_calls_waiter;

void wait_for_jitted_calls(const CommHandle& comm, JittedFailure failure);

/// Comes before every call that takes a turn on `comm`, and needs the GIL.
inline void follow_jitted_calls(const CommHandle& comm,
                                JittedFailure failure = JittedFailure::raise) {
  if (jitted_calls_waiter) [[unlikely]]
    wait_for_jitted_calls(comm, failure);
}

}  // namespace closeranks::python
