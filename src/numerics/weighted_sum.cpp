#include "numerics/weighted_sum.hpp"

#include "numerics/float_mode.hpp"
#include "numerics/formats.hpp"

namespace closeranks::internal::CLOSERANKS_KERNELS {
namespace {

Floats times(Floats values, float weight) { return values * weight; }

BFloat16Pairs::Wide times(const BFloat16Pairs::Wide& values, float weight) {
  return {values.low * weight, values.high * weight};
}

/// BFloat16Pairs cannot narrow a NaN that has bits in its low half.
float without_payload(float weight) {
  return __builtin_isnan(weight) ? __builtin_nanf("") : weight;
}

template <class Format>
void add_weighted(const WeightedRows& args) {
  using Packed = typename Format::Packed;
  using Wide = typename Format::Wide;
  // Each sum is a chain of additions, so several run side by side.
  constexpr std::size_t kChains = 4;
  const DefaultFloatMode mode;
  const std::size_t bytes = args.count * kItemBytes<Format>;
  std::size_t offset = 0;
  for (; offset + kChains * sizeof(Packed) <= bytes; offset += kChains * sizeof(Packed)) {
    Wide sums[kChains]{};
    for (int row = 0; row < args.row_count; ++row) {
      const std::byte* from = args.rows[row] + offset;
      const float weight = without_payload(args.weights[row]);
      for (std::size_t chain = 0; chain < kChains; ++chain) {
        const Wide values = Format::widen(load<Packed>(from + chain * sizeof(Packed)));
        sums[chain] = sums[chain] + times(values, weight);
      }
    }
    for (std::size_t chain = 0; chain < kChains; ++chain) {
      store(args.output + offset + chain * sizeof(Packed), Format::narrow(sums[chain]));
    }
  }
  for (; offset < bytes; offset += sizeof(Packed)) {
    const std::size_t left = bytes - offset < sizeof(Packed) ? bytes - offset : sizeof(Packed);
    Wide sum{};
    for (int row = 0; row < args.row_count; ++row) {
      Packed packed{};
      __builtin_memcpy(&packed, args.rows[row] + offset, left);
      sum = sum + times(Format::widen(packed), without_payload(args.weights[row]));
    }
    const Packed result = Format::narrow(sum);
    __builtin_memcpy(args.output + offset, &result, left);
  }
}

}  // namespace

WeightedSum find_weighted_sum(DType dtype) {
  if (dtype == DType::float32) return add_weighted<Native<float>>;
  if (dtype == DType::bfloat16) return add_weighted<BFloat16Pairs>;
  return dtype == DType::float16 ? add_weighted<Float16> : nullptr;
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
