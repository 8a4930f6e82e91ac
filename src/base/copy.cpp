#include "base/copy.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>

#include "base/system.hpp"

namespace closeranks::internal {

#ifdef __x86_64__
namespace {

template <bool kStreaming>
[[gnu::target("avx")]] void copy_line(std::byte* to, const std::byte* from) {
  for (std::size_t offset = 0; offset < kCacheLine; offset += sizeof(__m256i)) {
    const __m256i part = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + offset));
    auto* target = reinterpret_cast<__m256i*>(to + offset);
    kStreaming ? _mm256_stream_si256(target, part) : _mm256_store_si256(target, part);
  }
}

/// The whole lines of the targets go in turn, and their ragged ends by memcpy.
template <bool... kStreaming>
[[gnu::target("avx")]] void copy_in_lines(std::array<Copy, sizeof...(kStreaming)> copies,
                                          std::size_t bytes) {
  const std::size_t middle = (bytes / kCacheLine - 1) * kCacheLine;
  for (auto& [to, from] : copies) {
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % kCacheLine;
    std::memcpy(to, from, head);
    to += head;
    from += head;
    std::memcpy(to + middle, from + middle, bytes - head - middle);
  }
  for (std::size_t offset = 0; offset < middle; offset += kCacheLine) {
    const Copy* next = copies.data();
    ((copy_line<kStreaming>(next->to + offset, next->from + offset), ++next), ...);
  }
  if ((kStreaming || ...)) _mm_sfence();
}

bool can_copy_in_lines(std::size_t bytes) {
  return bytes >= 2 * kCacheLine && __builtin_cpu_supports("avx");
}

}  // namespace
#endif

// Arm's cores notice a long run of stores by themselves.
void stream_bytes(void* to, const void* from, std::size_t bytes) {
#ifdef __x86_64__
  const Copy copy{static_cast<std::byte*>(to), static_cast<const std::byte*>(from)};
  if (can_copy_in_lines(bytes)) return copy_in_lines<true>({copy}, bytes);
#endif
  copy_bytes(to, from, bytes);
}

void stream_both(Copy first, Copy second, std::size_t bytes) {
#ifdef __x86_64__
  if (can_copy_in_lines(bytes)) return copy_in_lines<true, true>({first, second}, bytes);
#endif
  for (const auto& [to, from] : {first, second}) copy_bytes(to, from, bytes);
}

void copy_twice(std::byte* first, std::byte* second, const std::byte* from, std::size_t bytes,
                [[maybe_unused]] bool streams) {
#ifdef __x86_64__
  if (can_copy_in_lines(bytes)) {
    const auto copy = streams ? copy_in_lines<false, true> : copy_in_lines<false, false>;
    return copy({Copy{first, from}, Copy{second, from}}, bytes);
  }
#endif
  for (std::byte* target : {first, second}) copy_bytes(target, from, bytes);
}

void copy_in_vectors(void* to, const void* from, std::size_t bytes) {
  constexpr std::size_t kStride = 64;
  auto* target = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  for (; bytes >= kStride; bytes -= kStride, target += kStride, source += kStride) {
    std::memcpy(target, source, kStride);
    asm volatile("" ::: "memory");  // Or the compiler turns the loop back into memcpy.
  }
  std::memcpy(target, source, bytes);
}

}  // namespace closeranks::internal
