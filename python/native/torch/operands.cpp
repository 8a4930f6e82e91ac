#include "torch/operands.hpp"

#include <stdexcept>

#include "calls/arguments.hpp"

namespace closeranks::python {
namespace {

using internal::Call;
using Use = BufferRefs::Use;
using nb::handle;

/// torch counts splits in rows, and an empty list means equal ones.
std::vector<std::int64_t> splits_in_elements(const Array& array, handle row_splits, int size) {
  const std::int64_t rows = array.axes().empty() ? 1 : array.axes()[0].extent;
  std::vector<std::int64_t> splits;
  if (nb::len(row_splits) != 0) splits = to_splits(row_splits, size, "splits");
  internal::validate_pieces(Pieces(array, 0, splits), size, "tensor");
  for (std::int64_t& split : splits) {
    if (rows != 0) split *= static_cast<std::int64_t>(array.count()) / rows;
  }
  return splits;
}

Pieces borrow_operand(BufferRefs& refs, handle operand, Use use, handle row_splits, int size) {
  const char* name = use == Use::read ? "the input" : "the output";
  if (operand.is_none()) return {};
  if (nb::isinstance<nb::list>(operand)) {
    std::vector<Array> list;
    for (const handle tensor : operand) list.push_back(refs.borrow(tensor, use, name).flattened());
    return Pieces::of(std::move(list));
  }
  const Array array = refs.borrow(operand, use, name);
  if (row_splits.is_none()) return array.flattened();
  return {array.flattened(), 0, splits_in_elements(array, row_splits, size)};
}

}  // namespace

void borrow_operands(Call& call, BufferRefs& refs, handle input, handle output, handle input_splits,
                     handle output_splits, int size) {
  call.output = borrow_operand(refs, output, Use::write, output_splits, size);
  call.input = input.is(output) && input_splits.is_none()
                   ? call.output
                   : borrow_operand(refs, input, Use::read, input_splits, size);
}

std::vector<Call> borrow_pairs(const Call& model, BufferRefs& refs, const nb::list& inputs,
                               const nb::list& outputs) {
  if (inputs.size() != outputs.size()) {
    throw std::invalid_argument(
        internal::concat("got ", inputs.size(), " inputs but ", outputs.size(), " outputs"));
  }
  if (inputs.empty()) throw std::invalid_argument("the list of tensors is empty");
  std::vector<Call> calls;
  calls.reserve(inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    borrow_operands(calls.emplace_back(model), refs, inputs[index], outputs[index]);
  }
  return calls;
}

}  // namespace closeranks::python
