#pragma once

#include <nanobind/nanobind.h>

#include "arrays/dlpack.hpp"
#include "closeranks/array.hpp"

// Views of torch's tensors. A bad one throws closeranks::TypeError or std::invalid_argument.
namespace closeranks::python {

struct Torch {
  nb::handle module;
  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle empty_like;
  const DlpackExchange* exchange = nullptr;
};

/// Empty until the program has imported torch.
const Torch& loaded_torch();

bool is_tensor(nb::handle object);
/// Whether it is a torch tensor or parameter, and of no subclass.
bool is_plain_tensor(nb::handle object);

nb::object storage_of(nb::handle tensor);

/// The values of a caller's tensor. `owner` becomes what keeps their memory alive.
Array view_tensor(nb::handle tensor, const char* name, nb::object& owner);
/// The memory of a tensor, which is all there is to one that torch has just allocated.
Array view_tensor_memory(nb::handle tensor, const char* name);

}  // namespace closeranks::python
