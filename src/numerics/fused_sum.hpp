#pragma once

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "numerics/float_mode.hpp"
#include "numerics/kernels.hpp"
#include "numerics/reduce.hpp"
#include "numerics/vector.hpp"

// The fast path for sums and averages of a few sources: one pass, with the tree in registers.
namespace closeranks::internal::CLOSERANKS_KERNELS {

/// Reads 2, 4, 6 or 8 bytes.
inline std::uint64_t load_piece(const std::byte* from, std::size_t bytes) {
  if (bytes == 8) return load<std::uint64_t>(from);
  if (bytes == 2) return load<std::uint16_t>(from);
  const std::uint64_t high = bytes == 6 ? load<std::uint16_t>(from + 4) : 0;
  return load<std::uint32_t>(from) | high << 32;
}

inline void store_piece(std::byte* to, std::size_t bytes, std::uint64_t piece) {
  if (bytes == 8) {
    store(to, piece);
  } else if (bytes == 2) {
    store(to, static_cast<std::uint16_t>(piece));
  } else {
    store(to, static_cast<std::uint32_t>(piece));
    if (bytes == 6) store(to + 4, static_cast<std::uint16_t>(piece >> 32));
  }
}

/// Copies kBytes to an address that is aligned to them or to 16.
template <std::size_t kBytes>
[[gnu::always_inline]] inline void save_group(std::byte* to, const std::byte* from,
                                              [[maybe_unused]] bool streams) {
#ifdef __x86_64__
  if (kBytes % sizeof(__m128i) == 0 && streams) {
    for (std::size_t at = 0; at < kBytes; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
    return;
  }
#endif
  std::memcpy(to, from, kBytes);
}

/// Reads `Format` and writes `Output`, which must have the same accumulators.
template <class Format, class Output = Format>
class FusedSum {
 public:
  /// Needs 2 to kMaxFusedSources sources, and elements of at least two bytes. Each source
  /// has `bytes` bytes.
  static void run(const ReduceArgs& args, std::size_t bytes, bool average) {
    if constexpr (std::is_floating_point_v<Element>) {
      const DefaultFloatMode mode;
      sum(args, bytes, average);
    } else {
      sum(args, bytes, average);
    }
  }

 private:
  using Element = typename Format::Element;
  using Packed = typename Format::Packed;
  using Wide = typename Format::Wide;
  using Result = typename Output::Packed;

  /// Neither a piece of a source nor its result may exceed eight bytes.
  static constexpr std::size_t kPieceBytes = sizeof(Result) > sizeof(Packed)
                                                 ? 8 * sizeof(Packed) / sizeof(Result)
                                                 : 8;

  static constexpr std::size_t in_output(std::size_t source_bytes) {
    constexpr std::size_t kPackedBytes = sizeof(Packed);
    if constexpr (sizeof(Result) >= kPackedBytes) {
      return source_bytes * (sizeof(Result) / kPackedBytes);
    } else {
      return source_bytes / (kPackedBytes / sizeof(Result));
    }
  }

  static void sum(const ReduceArgs& args, std::size_t bytes, bool average) {
    static constexpr void (*kSumGroups[kMaxFusedSources - 1])(
        const ReduceArgs&, std::size_t, bool) = {sum_groups<2>, sum_groups<3>, sum_groups<4>,
                                                 sum_groups<5>, sum_groups<6>, sum_groups<7>,
                                                 sum_groups<8>};
    const std::size_t body = bytes - bytes % sizeof(Packed);
    if (body > 0) kSumGroups[args.source_count - 2](args, body, average);
    if (args.saved != nullptr) {
      std::memcpy(args.saved + in_output(body), args.output + in_output(body),
                  in_output(bytes - body));
#ifdef __x86_64__
      _mm_sfence();
#endif
    }
    for (std::size_t offset = body; offset < bytes; offset += kPieceBytes) {
      sum_piece(args, offset, bytes - offset < kPieceBytes ? bytes - offset : kPieceBytes, average);
    }
  }

  template <int kSources>
  static void sum_groups(const ReduceArgs& args, std::size_t bytes, bool average) {
    // Without local copies, every store would force the pointers to be loaded again.
    const std::byte* sources[kSources];
    for (int i = 0; i < kSources; ++i) sources[i] = args.sources[i];
    std::byte* const output = args.output;
    std::byte* const copy = args.copy;
    std::byte* const saved = args.saved;
    const bool streams = args.streams_saved;

    for (std::size_t offset = 0; offset < bytes; offset += sizeof(Packed)) {
      const Result result = finish(sum_tree<kSources>(sources, offset), kSources, average);
      if (saved != nullptr)
        save_group<sizeof(Result)>(saved + in_output(offset), output + in_output(offset), streams);
      store(output + in_output(offset), result);
      if (copy != nullptr) store(copy + in_output(offset), result);
    }
  }

  template <int kSize>
  [[gnu::always_inline]] static Wide sum_tree(const std::byte* const* sources, std::size_t offset) {
    if constexpr (kSize == 1) {
      return Format::widen(load<Packed>(sources[0] + offset));
    } else {
      constexpr int kLeft = kSize > 4 ? 4 : (kSize > 2 ? 2 : 1);
      return sum_tree<kLeft>(sources, offset) + sum_tree<kSize - kLeft>(sources + kLeft, offset);
    }
  }

  /// Sums up to eight bytes in the first lanes of a group. They get there through a register,
  /// because loading a vector from a freshly padded buffer stalls.
  static void sum_piece(const ReduceArgs& args, std::size_t offset, std::size_t bytes,
                        bool average) {
    using Pieces = Vector<std::uint64_t, sizeof(Packed) / 8>;
    using ResultPieces = Vector<std::uint64_t, sizeof(Result) / 8>;
    const int count = args.source_count;
    const auto leaf = [&](int i) {
      return Format::widen(bits_as<Packed>(Pieces{load_piece(args.sources[i] + offset, bytes)}));
    };
    const auto pair = [&](int i) { return i + 1 < count ? leaf(i) + leaf(i + 1) : leaf(i); };

    Wide total = leaf(0) + leaf(1);
    if (count > 2) total = total + pair(2);
    if (count > 4) total = total + (count > 6 ? pair(4) + pair(6) : pair(4));

    const std::uint64_t result = bits_as<ResultPieces>(finish(total, count, average))[0];
    store_piece(args.output + in_output(offset), in_output(bytes), result);
    if (args.copy != nullptr) store_piece(args.copy + in_output(offset), in_output(bytes), result);
  }

  [[gnu::always_inline]] static Result finish(Wide total, int source_count, bool average) {
    if constexpr (std::is_floating_point_v<Element>) {
      if (average) total = total / static_cast<Element>(source_count);
    }
    return Output::narrow(total);
  }
};

}  // namespace closeranks::internal::CLOSERANKS_KERNELS
