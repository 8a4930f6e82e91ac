#pragma once

#include <atomic>

#include "xla/abi.hpp"

namespace closeranks::python {

/// Whether a thread other than the main one has run a program with calls. Until then calls may keep
/// XLA's threads while they wait, which is faster.
inline std::atomic<bool> xla_threads_are_shared{false};

/// What XLA calls to run a collective of closeranks.jax.
xla::Error* handle_xla_call(xla::CallFrame* frame);

}  // namespace closeranks::python
