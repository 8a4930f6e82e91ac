#pragma once

#include <nanobind/nanobind.h>

namespace closeranks::python {

/// Binds DeviceCall: a collective on arrays of which only the shapes and dtypes are known here.
void bind_device_call(nanobind::module_& module);

}  // namespace closeranks::python
