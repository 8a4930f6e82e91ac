#pragma once

#include <cstddef>
#include <type_traits>

#include "numerics/float_mode.hpp"
#include "numerics/formats.hpp"
#include "numerics/kernels.hpp"
#include "numerics/stages.hpp"
#include "numerics/vector.hpp"

// The general kernel: any format, operator and number of sources. Its passes depend on the format
// or on the operator but never on both, which keeps the code small.
namespace closeranks::internal::CLOSERANKS_KERNELS {

template <class Format>
void widen_groups(const std::byte* packed, std::byte* wide, std::size_t groups) {
  using Packed = typename Format::Packed;
  using Wide = typename Format::Wide;
  for (std::size_t i = 0; i < groups; ++i) {
    store(wide + i * sizeof(Wide), Format::widen(load<Packed>(packed + i * sizeof(Packed))));
  }
}

template <class Format>
void narrow_groups(const std::byte* wide, std::byte* packed, std::size_t groups) {
  using Packed = typename Format::Packed;
  using Wide = typename Format::Wide;
  for (std::size_t i = 0; i < groups; ++i) {
    store(packed + i * sizeof(Packed), Format::narrow(load<Wide>(wide + i * sizeof(Wide))));
  }
}

template <class Wide, class Operator>
void combine_groups(const std::byte* left, const std::byte* right, std::byte* combined,
                    std::size_t groups) {
  for (std::size_t at = 0; at < groups * sizeof(Wide); at += sizeof(Wide)) {
    store(combined + at, Operator::apply(load<Wide>(left + at), load<Wide>(right + at)));
  }
}

template <class Wide, class Element>
void scale_groups(const std::byte* wide, double factor, std::byte* scaled, std::size_t groups) {
  for (std::size_t at = 0; at < groups * sizeof(Wide); at += sizeof(Wide)) {
    store(scaled + at, load<Wide>(wide + at) * static_cast<Element>(factor));
  }
}

template <class Wide, class Element>
void divide_groups(const std::byte* wide, int divisor, std::byte* divided, std::size_t groups) {
  for (std::size_t at = 0; at < groups * sizeof(Wide); at += sizeof(Wide)) {
    store(divided + at, load<Wide>(wide + at) / static_cast<Element>(divisor));
  }
}

/// What is applied besides the operator.
enum class Scaling { none, premultiply, average };

template <class Format, class Operator, Scaling kScaling, int kParts>
constexpr Stages make_stages() {
  using Element = typename Format::Element;
  using Packed = typename Format::Packed;
  using Wide = typename Format::Wide;
  static_assert(sizeof(Wide) <= kMaxGroupBytes);

  constexpr std::size_t kPackedBytes = sizeof(Packed);
  Stages stages{.item_bytes = kItemBytes<Format, kParts>,
                .packed_group_bytes = kPackedBytes,
                .wide_group_bytes = sizeof(Wide),
                .widening = sizeof(Wide) / kPackedBytes,
                .combine = combine_groups<Wide, Operator>,
                .narrow = narrow_groups<Format>};
  if constexpr (!std::is_same_v<Format, Native<Element>>) stages.widen = widen_groups<Format>;
  if constexpr (kScaling == Scaling::premultiply) stages.scale = scale_groups<Wide, Element>;
  if constexpr (kScaling == Scaling::average) stages.divide = divide_groups<Wide, Element>;
  return stages;
}

template <class Format, class Operator, Scaling kScaling, int kParts>
constexpr Stages kStages = make_stages<Format, Operator, kScaling, kParts>();

template <class Format, class Operator, Scaling kScaling, int kParts, class Args>
void staged_kernel(const Args& args) {
  if constexpr (std::is_floating_point_v<typename Format::Element>) {
    const DefaultFloatMode mode;
    reduce_in_stages(kStages<Format, Operator, kScaling, kParts>, args);
  } else {
    reduce_in_stages(kStages<Format, Operator, kScaling, kParts>, args);
  }
}

template <class Format, class Operator, Scaling kScaling = Scaling::none, int kParts = 1>
Kernels staged_kernels() {
  return {.reduce = staged_kernel<Format, Operator, kScaling, kParts, ReduceArgs>,
          .reduce_subtrees = staged_kernel<Format, Operator, kScaling, kParts, SubtreeArgs>,
          .stages = &kStages<Format, Operator, kScaling, kParts>};
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
