#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "closeranks/communicator.hpp"

// Collectives take their arguments as plain objects and convert them here. If nanobind did it, a
// rank with a bad argument would leave without taking its turn.
namespace closeranks::python {

namespace nb = nanobind;

std::int64_t to_integer(nb::handle object, const char* name);
int to_int(nb::handle object, const char* name);
bool to_flag(nb::handle object, const char* name);
/// Empty for None.
std::vector<std::int64_t> to_splits(nb::handle object, int size, const char* name);
/// From any iterable. Empty for None.
std::vector<int> to_ints(nb::handle object, const char* name);
/// From a number of seconds or a timedelta.
std::optional<Seconds> to_timeout(nb::handle object);
Reduction to_reduction(nb::handle op, nb::handle factor);
/// Wire::none for None.
Wire to_wire(nb::handle name);
Mode to_mode(nb::handle async_op);

}  // namespace closeranks::python
