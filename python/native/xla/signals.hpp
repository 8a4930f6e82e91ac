#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace closeranks::python {

/// For an exception that cannot pass through XLA: Python raises it when it next runs code.
inline void raise_later(const nanobind::python_error& error) {
  const auto restore = [](void* kept) {
    std::unique_ptr<nanobind::python_error>(static_cast<nanobind::python_error*>(kept))->restore();
    return -1;
  };
  auto* kept = new nanobind::python_error(error);
  if (Py_AddPendingCall(restore, kept) != 0) delete kept;
}

}  // namespace closeranks::python
