#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "numerics/float_mode.hpp"
#include "numerics/reduce.hpp"
#include "numerics/vector.hpp"

// The fast path for sums and averages of a few sources: one pass, with the tree in registers.
namespace closeranks::internal::CLOSERANKS_KERNELS {

constexpr int kMaxFusedSources = 8;

consteval int left_subtree_size(int size) {
  int left = 1;
  while (2 * left < size) left *= 2;
  return left;
}

/// Moves a whole group.
template <class Packed>
struct GroupAccess {
  Packed read(const std::byte* from) const { return load<Packed>(from); }
  void write(std::byte* to, Packed packed) const { store(to, packed); }
};

/// Moves up to eight bytes, an even number, in the first lanes of a group. They go through a
/// register, because loading a vector from a freshly padded buffer stalls.
template <class Packed>
struct TailAccess {
  using Longs = Vector<std::uint64_t, sizeof(Packed) / 8>;

  Packed read(const std::byte* from) const {
    return bits_as<Packed>(Longs{bytes == 8 ? load<std::uint64_t>(from) : read_short(from)});
  }

  void write(std::byte* to, Packed packed) const {
    const std::uint64_t first = bits_as<Longs>(packed)[0];
    if (bytes == 8) {
      store(to, first);
      return;
    }
    if ((bytes & 4) != 0) store(to, static_cast<std::uint32_t>(first));
    if ((bytes & 2) != 0) store(to + (bytes & 4), static_cast<std::uint16_t>(first >> skipped()));
  }

  std::uint64_t read_short(const std::byte* from) const {
    std::uint64_t first = (bytes & 4) != 0 ? load<std::uint32_t>(from) : 0;
    if ((bytes & 2) != 0)
      first |= std::uint64_t{load<std::uint16_t>(from + (bytes & 4))} << skipped();
    return first;
  }

  std::size_t skipped() const { return 8 * (bytes & 4); }

  std::size_t bytes;
};

template <class Format, int kSources>
class FusedSum {
 public:
  static void run(const ReduceArgs& args, std::size_t bytes, bool average) {
    const FusedSum sum(args, average);
    std::size_t offset = 0;
    for (; offset + sizeof(Packed) <= bytes; offset += sizeof(Packed)) {
      sum.step(offset, GroupAccess<Packed>{});
    }
    for (; offset < bytes; offset += 8) {
      sum.step(offset, TailAccess<Packed>{bytes - offset < 8 ? bytes - offset : 8});
    }
  }

 private:
  using Element = typename Format::Element;
  using Packed = typename Format::Packed;
  using Wide = typename Format::Wide;

  // Copies the pointers, or every store would force them to be loaded again.
  FusedSum(const ReduceArgs& args, bool average)
      : output_(args.output), copy_(args.copy), average_(average) {
    for (int i = 0; i < kSources; ++i) sources_[i] = args.sources[i];
  }

  template <class Access>
  [[gnu::always_inline]] void step(std::size_t offset, Access access) const {
    Wide total = subtree<0, kSources>(offset, access);
    if constexpr (std::is_floating_point_v<Element>) {
      if (average_) total = total / Element{kSources};
    }
    const Packed result = Format::narrow(total);
    access.write(output_ + offset, result);
    if (copy_ != nullptr) access.write(copy_ + offset, result);
  }

  template <int kFirst, int kSize, class Access>
  [[gnu::always_inline]] Wide subtree(std::size_t offset, Access access) const {
    if constexpr (kSize == 1) {
      return Format::widen(access.read(sources_[kFirst] + offset));
    } else {
      constexpr int kLeft = left_subtree_size(kSize);
      return subtree<kFirst, kLeft>(offset, access) +
             subtree<kFirst + kLeft, kSize - kLeft>(offset, access);
    }
  }

  const std::byte* sources_[kSources];
  std::byte* output_;
  std::byte* copy_;
  bool average_;
};

/// Needs 2 to kMaxFusedSources sources.
template <class Format>
void fused_sum(const ReduceArgs& args, std::size_t bytes, bool average) {
  static constexpr void (*kRun[kMaxFusedSources - 1])(const ReduceArgs&, std::size_t, bool) = {
      FusedSum<Format, 2>::run, FusedSum<Format, 3>::run, FusedSum<Format, 4>::run,
      FusedSum<Format, 5>::run, FusedSum<Format, 6>::run, FusedSum<Format, 7>::run,
      FusedSum<Format, 8>::run};
  if constexpr (std::is_floating_point_v<typename Format::Element>) {
    const DefaultFloatMode mode;
    kRun[args.source_count - 2](args, bytes, average);
  } else {
    kRun[args.source_count - 2](args, bytes, average);
  }
}

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
