#pragma once

#include "xla_abi.hpp"

namespace closeranks::python {

/// What XLA calls to run a collective of closeranks.jax.
xla::Error* handle_xla_call(xla::CallFrame* frame);

}  // namespace closeranks::python
