// Which kernel serves each dtype and operator. This file is built once per instruction set.

#include "numerics/kernels.hpp"

#include <cstdint>
#include <type_traits>

#include "numerics/conversions.hpp"
#include "numerics/formats.hpp"
#include "numerics/fused_sum.hpp"
#include "numerics/operators.hpp"
#include "numerics/staged_kernel.hpp"

namespace closeranks::internal::CLOSERANKS_KERNELS {
namespace {

template <class Format, class Fused, Scaling kScaling, int kParts>
void sum_kernel(const ReduceArgs& args) {
  if (args.source_count >= 2 && args.source_count <= kMaxFusedSources) {
    FusedSum<Fused>::run(args, args.count * kItemBytes<Fused, kParts>,
                         kScaling == Scaling::average);
  } else {
    staged_kernel<Format, Add, kScaling, kParts>(args);
  }
}

template <class From, class To, int kParts>
void converting_sum_kernel(const ReduceArgs& args) {
  FusedSum<From, To>::run(args, args.count * kItemBytes<From, kParts>, false);
}

/// `Fused` is the format for the fast path, or void if the dtype is too rare to deserve one.
template <class Format, class Fused, Scaling kScaling = Scaling::none, int kParts = 1>
Kernels sum_kernels() {
  Kernels kernels = staged_kernels<Format, Add, kScaling, kParts>();
  if constexpr (!std::is_void_v<Fused>) {
    // These take Format, because Fused need not keep its accumulators in element order.
    using Accumulators = Native<typename Format::Element>;
    kernels.reduce = sum_kernel<Format, Fused, kScaling, kParts>;
    kernels.raw_to_accumulators = converting_sum_kernel<Format, Accumulators, kParts>;
    kernels.accumulators_to_accumulators =
        converting_sum_kernel<Accumulators, Accumulators, kParts>;
    if constexpr (kScaling == Scaling::none) {
      kernels.accumulators_to_result = converting_sum_kernel<Accumulators, Format, kParts>;
    }
  }
  return kernels;
}

Kernels boolean_kernels(Op op) {
  switch (op) {
    case Op::sum:
    case Op::max:
    case Op::bit_or:
      return staged_kernels<Boolean, BitOr>();
    case Op::prod:
    case Op::min:
    case Op::bit_and:
      return staged_kernels<Boolean, BitAnd>();
    case Op::bit_xor:
      return staged_kernels<Boolean, BitXor>();
    default:
      return {};
  }
}

template <class T>
Kernels integer_kernels(Op op) {
  using Wrapping = Native<std::make_unsigned_t<T>>;
  switch (op) {
    case Op::sum:
      return sum_kernels<Wrapping, std::conditional_t<sizeof(T) >= 4, Wrapping, void>>();
    case Op::avg:
      return staged_kernels<Roomy<T>, Add, Scaling::average>();
    case Op::prod:
      return staged_kernels<Wrapping, Multiply>();
    case Op::min:
      return staged_kernels<Native<T>, Min>();
    case Op::max:
      return staged_kernels<Native<T>, Max>();
    case Op::bit_and:
      return staged_kernels<Wrapping, BitAnd>();
    case Op::bit_or:
      return staged_kernels<Wrapping, BitOr>();
    case Op::bit_xor:
      return staged_kernels<Wrapping, BitXor>();
    default:
      return {};
  }
}

template <class Format, class Fused = void>
Kernels float_kernels(Op op) {
  switch (op) {
    case Op::sum:
      return sum_kernels<Format, Fused>();
    case Op::avg:
      return sum_kernels<Format, Fused, Scaling::average>();
    case Op::premul_sum:
      return staged_kernels<Format, Add, Scaling::premultiply>();
    case Op::prod:
      return staged_kernels<Format, Multiply>();
    case Op::min:
      return staged_kernels<Format, FloatMin>();
    case Op::max:
      return staged_kernels<Format, FloatMax>();
    default:
      return {};
  }
}

template <class Part>
Kernels complex_kernels(Op op) {
  using Format = Native<Part>;
  constexpr int kParts = 2;
  switch (op) {
    case Op::sum:
      return sum_kernels<Format, Format, Scaling::none, kParts>();
    case Op::avg:
      return sum_kernels<Format, Format, Scaling::average, kParts>();
    case Op::premul_sum:
      return staged_kernels<Format, Add, Scaling::premultiply, kParts>();
    case Op::prod:
      return staged_kernels<Format, ComplexMultiply, Scaling::none, kParts>();
    default:
      return {};
  }
}

}  // namespace

Kernels find_kernels(DType dtype, Op op) {
  switch (dtype) {
    case DType::boolean:
      return boolean_kernels(op);
    case DType::int8:
      return integer_kernels<std::int8_t>(op);
    case DType::int16:
      return integer_kernels<std::int16_t>(op);
    case DType::int32:
      return integer_kernels<std::int32_t>(op);
    case DType::int64:
      return integer_kernels<std::int64_t>(op);
    case DType::uint8:
      return integer_kernels<std::uint8_t>(op);
    case DType::uint16:
      return integer_kernels<std::uint16_t>(op);
    case DType::uint32:
      return integer_kernels<std::uint32_t>(op);
    case DType::uint64:
      return integer_kernels<std::uint64_t>(op);
    case DType::float8_e4m3fn:
      return float_kernels<Float8E4m3fn>(op);
    case DType::float8_e4m3fnuz:
      return float_kernels<Float8E4m3fnuz>(op);
    case DType::float8_e5m2:
      return float_kernels<Float8E5m2>(op);
    case DType::float8_e5m2fnuz:
      return float_kernels<Float8E5m2fnuz>(op);
    case DType::float16:
      return float_kernels<Float16, Float16>(op);
    case DType::bfloat16:
      return float_kernels<BFloat16, BFloat16Pairs>(op);
    case DType::float32:
      return float_kernels<Native<float>, Native<float>>(op);
    case DType::float64:
      return float_kernels<Native<double>, Native<double>>(op);
    case DType::complex64:
      return complex_kernels<float>(op);
    case DType::complex128:
      return complex_kernels<double>(op);
    case DType::opaque:
      break;
  }
  return {};
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
