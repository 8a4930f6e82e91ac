#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "api/internal.hpp"
#include "arrays/arrays.hpp"

// torch compares sizes by count and not by shape, brings its own outputs, and passes pieces as
// lists.
namespace closeranks::python {

/// Sets the call's input and output. Each is a tensor, a list with one for each rank, or None.
/// Splits are None or a list of numbers of rows.
void borrow_operands(internal::Call& call, BufferRefs& refs, nb::handle input, nb::handle output,
                     nb::handle input_splits = nb::none(), nb::handle output_splits = nb::none(),
                     int size = 0);

/// A call like `model` for each input and output, of which there must be at least one.
std::vector<internal::Call> borrow_pairs(const internal::Call& model, BufferRefs& refs,
                                         const nb::list& inputs, const nb::list& outputs);

}  // namespace closeranks::python
