#include "numerics/weighted_sum.hpp"

#include "numerics/float_mode.hpp"
#include "numerics/formats.hpp"

namespace closeranks::internal::CLOSERANKS_KERNELS {
namespace {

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
      const float weight = args.weights[row];
      for (std::size_t chain = 0; chain < kChains; ++chain) {
        sums[chain] += Format::widen(load<Packed>(from + chain * sizeof(Packed))) * weight;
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
      sum += Format::widen(packed) * args.weights[row];
    }
    const Packed result = Format::narrow(sum);
    __builtin_memcpy(args.output + offset, &result, left);
  }
}

}  // namespace

WeightedSum find_weighted_sum(DType dtype) {
  if (dtype == DType::float32) return add_weighted<Native<float>>;
  if (dtype == DType::bfloat16) return add_weighted<BFloat16>;
  return dtype == DType::float16 ? add_weighted<Float16> : nullptr;
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
