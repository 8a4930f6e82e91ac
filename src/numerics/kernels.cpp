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

/// `Fused` is the format for the fast path, or void if the dtype is too rare to deserve one.
template <class Format, class Fused, Scaling kScaling = Scaling::none, int kParts = 1>
void sum_kernel(const ReduceArgs& args) {
  if constexpr (!std::is_void_v<Fused>) {
    if (args.source_count >= 2 && args.source_count <= kMaxFusedSources) {
      FusedSum<Fused>::run(args, args.count * kItemBytes<Fused, kParts>,
                           kScaling == Scaling::average);
      return;
    }
  }
  staged_kernel<Format, Add, kScaling, kParts>(args);
}

ReduceKernel boolean_kernel(Op op) {
  switch (op) {
    case Op::sum:
    case Op::max:
    case Op::bit_or:
      return staged_kernel<Boolean, BitOr>;
    case Op::prod:
    case Op::min:
    case Op::bit_and:
      return staged_kernel<Boolean, BitAnd>;
    case Op::bit_xor:
      return staged_kernel<Boolean, BitXor>;
    default:
      return nullptr;
  }
}

template <class T>
ReduceKernel integer_kernel(Op op) {
  using Wrapping = Native<std::make_unsigned_t<T>>;
  switch (op) {
    case Op::sum:
      return sum_kernel<Wrapping, std::conditional_t<sizeof(T) >= 4, Wrapping, void>>;
    case Op::avg:
      return staged_kernel<Roomy<T>, Add, Scaling::average>;
    case Op::prod:
      return staged_kernel<Wrapping, Multiply>;
    case Op::min:
      return staged_kernel<Native<T>, Min>;
    case Op::max:
      return staged_kernel<Native<T>, Max>;
    case Op::bit_and:
      return staged_kernel<Wrapping, BitAnd>;
    case Op::bit_or:
      return staged_kernel<Wrapping, BitOr>;
    case Op::bit_xor:
      return staged_kernel<Wrapping, BitXor>;
    default:
      return nullptr;
  }
}

template <class Format, class Fused = void>
ReduceKernel float_kernel(Op op) {
  switch (op) {
    case Op::sum:
      return sum_kernel<Format, Fused>;
    case Op::avg:
      return sum_kernel<Format, Fused, Scaling::average>;
    case Op::premul_sum:
      return staged_kernel<Format, Add, Scaling::premultiply>;
    case Op::prod:
      return staged_kernel<Format, Multiply>;
    case Op::min:
      return staged_kernel<Format, FloatMin>;
    case Op::max:
      return staged_kernel<Format, FloatMax>;
    default:
      return nullptr;
  }
}

template <class Part>
ReduceKernel complex_kernel(Op op) {
  using Format = Native<Part>;
  constexpr int kParts = 2;
  switch (op) {
    case Op::sum:
      return sum_kernel<Format, Format, Scaling::none, kParts>;
    case Op::avg:
      return sum_kernel<Format, Format, Scaling::average, kParts>;
    case Op::premul_sum:
      return staged_kernel<Format, Add, Scaling::premultiply, kParts>;
    case Op::prod:
      return staged_kernel<Format, ComplexMultiply, Scaling::none, kParts>;
    default:
      return nullptr;
  }
}

}  // namespace

ReduceKernel find_kernel(DType dtype, Op op) {
  switch (dtype) {
    case DType::boolean:
      return boolean_kernel(op);
    case DType::int8:
      return integer_kernel<std::int8_t>(op);
    case DType::int16:
      return integer_kernel<std::int16_t>(op);
    case DType::int32:
      return integer_kernel<std::int32_t>(op);
    case DType::int64:
      return integer_kernel<std::int64_t>(op);
    case DType::uint8:
      return integer_kernel<std::uint8_t>(op);
    case DType::uint16:
      return integer_kernel<std::uint16_t>(op);
    case DType::uint32:
      return integer_kernel<std::uint32_t>(op);
    case DType::uint64:
      return integer_kernel<std::uint64_t>(op);
    case DType::float8_e4m3fn:
      return float_kernel<Float8E4m3fn>(op);
    case DType::float8_e4m3fnuz:
      return float_kernel<Float8E4m3fnuz>(op);
    case DType::float8_e5m2:
      return float_kernel<Float8E5m2>(op);
    case DType::float8_e5m2fnuz:
      return float_kernel<Float8E5m2fnuz>(op);
    case DType::float16:
      return float_kernel<Float16, Float16>(op);
    case DType::bfloat16:
      return float_kernel<BFloat16, BFloat16Pairs>(op);
    case DType::float32:
      return float_kernel<Native<float>, Native<float>>(op);
    case DType::float64:
      return float_kernel<Native<double>, Native<double>>(op);
    case DType::complex64:
      return complex_kernel<float>(op);
    case DType::complex128:
      return complex_kernel<double>(op);
    case DType::opaque:
      break;
  }
  return nullptr;
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
