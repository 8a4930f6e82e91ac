#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "closeranks/communicator.hpp"

// Collectives take their arguments as plain objects and convert them here. If nanobind did it, a
// rank with a bad argument would leave without taking its turn. A number or a list that is given as
// an array is read only once the pending calls that write it have ended.
namespace closeranks::python {

namespace nb = nanobind;

std::int64_t to_integer(nb::handle object, const char* name);
int to_int(nb::handle object, const char* name);
double to_number(nb::handle object, const char* name, const char* wanted);
std::string to_text(nb::handle object, const char* name, const char* wanted);
bool to_flag(nb::handle object, const char* name);
/// The items of any iterable. If there are more than `most`, it reads no further and throws
/// std::invalid_argument with the message too_many(how many there are).
nb::tuple to_items(nb::handle object, const char* name, std::size_t most,
                   const std::function<std::string(const std::string&)>& too_many);
/// Empty for None.
std::vector<std::int64_t> to_splits(nb::handle object, int size, const char* name);
/// From any iterable of ranks or the like, with at most 2^17 entries. Empty for None.
std::vector<int> to_ints(nb::handle object, const char* name);
/// From a number of seconds or a timedelta.
std::optional<Seconds> to_timeout(nb::handle object);
Reduction to_reduction(nb::handle op, nb::handle factor);
/// Wire::none for None.
Wire to_wire(nb::handle name);
Mode to_mode(nb::handle async_op);

}  // namespace closeranks::python
