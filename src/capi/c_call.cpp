#include "capi/c_call.hpp"

#include <numeric>

#include "base/dtype.hpp"
#include "capi/arguments.hpp"
#include "collectives/check/validate.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks::internal {
namespace {

static_assert(CLOSERANKS_COMPLEX128 == static_cast<int>(DType::complex128));
static_assert(CLOSERANKS_PREMUL_SUM == static_cast<int>(Op::premul_sum));
static_assert(CLOSERANKS_WIRE_INT8 == static_cast<int>(kLastWire));
static_assert(CLOSERANKS_ANY_SOURCE == any_source);

template <class Enum>
Enum enumerator(int value, Enum last, const char* name) {
  if (value >= 0 && value <= static_cast<int>(last)) return static_cast<Enum>(value);
  throw std::invalid_argument(concat(name, " is ", value, ", which is no closeranks_", name));
}

template <class Void>
Array adjacent(Void* data, std::size_t count, closeranks_dtype code, std::size_t pieces = 1) {
  const DType dtype = enumerator(code, DType::complex128, "dtype");
  if (std::ptrdiff_t bytes = 0; __builtin_mul_overflow(count, pieces * item_size(dtype), &bytes)) {
    throw std::invalid_argument(concat(count, " elements cannot fit in memory"));
  }
  return {data, count * pieces, dtype};
}

template <class Void>
Pieces side(Form form, Void* data, const CArguments& given, const std::int64_t* splits, int size) {
  if (form == Form::none) return {};
  if (form == Form::array) return adjacent(data, given.count, given.dtype);
  if (splits == nullptr) return adjacent(data, given.count, given.dtype, size);
  std::vector<std::int64_t> extents(splits, splits + size);
  validate_splits(extents, size);
  const Array whole = adjacent(data, std::reduce(extents.begin(), extents.end()), given.dtype);
  return {whole, 0, std::move(extents)};
}

/// An option that would be ignored is a mistake.
void refuse_unused(const closeranks_call_options& options, const Call& call) {
  const Traits& traits = call.traits();
  const auto refuse_if = [&](bool unused, const char* name) {
    if (unused) throw std::invalid_argument(concat(traits.name, " takes no ", name));
  };
  refuse_if(options.input_splits != nullptr && traits.input != Form::pieces, "input_splits");
  refuse_if(options.output_splits != nullptr && traits.output != Form::pieces, "output_splits");
  refuse_if(options.factor != 0 && call.reduction.op != Op::premul_sum,
            "factor, except for CLOSERANKS_PREMUL_SUM");
  const bool exact = traits.root_side == RootSide::output || call.collective == Collective::scatter;
  refuse_if(call.wire != Wire::none && exact, "wire format");
}

}  // namespace

Call CCall::convert(Communicator& comm, Collective collective, const CArguments& given, Mode mode) {
  return comm.impl().prepare_or_reject(collective, mode, [&] {
    const closeranks_call_options options = read_stamped(given.options);
    const Op op = enumerator(given.op, Op::premul_sum, "op");
    if (op == Op::premul_sum && given.options == nullptr) {
      throw std::invalid_argument("CLOSERANKS_PREMUL_SUM needs options with a factor");
    }
    Call call{collective};
    call.root = given.root;
    call.reduction = op == Op::premul_sum ? Reduction(op, options.factor) : Reduction(op);
    call.wire = enumerator(options.wire, kLastWire, "wire");
    const int rank = comm.rank();
    const int size = comm.size();
    call.input = side(call.input_form(rank), given.input, given, options.input_splits, size);
    call.output = side(call.output_form(rank), given.output, given, options.output_splits, size);
    refuse_unused(options, call);
    return call;
  });
}

void CCall::require_result(Communicator& comm, Collective collective, const void* result,
                           const char* name) {
  comm.impl().prepare_or_reject(collective, Mode::blocking,
                                [&] { required(static_cast<const char*>(result), name); });
}

Array CCall::array(const void* data, std::size_t count, closeranks_dtype dtype) {
  return adjacent(data, count, dtype);
}

Array CCall::array(void* data, std::size_t count, closeranks_dtype dtype) {
  return adjacent(data, count, dtype);
}

}  // namespace closeranks::internal
