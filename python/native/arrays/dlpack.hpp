#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <vector>

#include "closeranks/array.hpp"

namespace closeranks::python {

namespace nb = nanobind;

/// Tests clear it, to have arrays in host memory taken for ones on a device.
inline bool borrows_host_memory = true;

/// DLPack's table of C functions, version 1, through which a tensor is viewed with no Python call.
struct DlpackExchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_table;
  std::array<const void*, 3> unused_functions;
  int (*view)(void* object, nb::dlpack::dltensor* out);
};

/// Null if the type offers none.
const DlpackExchange* find_exchange(nb::handle type);

/// What __dlpack__ gave. `tensor` is valid while `capsule` lives.
struct Exported {
  nb::object capsule;
  const nb::dlpack::dltensor* tensor;
  bool writable;
};

Exported export_dlpack(nb::handle object, const char* name);

/// An uninitialised array that any library's from_dlpack takes.
nb::object allocate_dlpack(nb::dlpack::dtype dtype, std::size_t item_size,
                           const std::vector<std::int64_t>& shape);

Array view_dlpack(const nb::dlpack::dltensor& tensor, bool writable, const char* name);

}  // namespace closeranks::python
