#include "base/copy.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/system.hpp"

namespace closeranks::internal {

#ifdef __x86_64__
namespace {

[[gnu::target("avx")]] void stream_lines(std::byte* to, const std::byte* from, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + offset),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + offset)));
  }
  _mm_sfence();
}

}  // namespace

void stream_bytes(void* to, const void* from, std::size_t bytes) {
  if (bytes < 2 * kCacheLine || !__builtin_cpu_supports("avx")) return copy_bytes(to, from, bytes);
  auto* target = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % kCacheLine;
  const std::size_t end = bytes - (bytes - head) % kCacheLine;
  std::memcpy(target, source, head);
  stream_lines(target + head, source + head, end - head);
  std::memcpy(target + end, source + end, bytes - end);
}
#else
// Arm's cores notice a long run of stores by themselves.
void stream_bytes(void* to, const void* from, std::size_t bytes) { copy_bytes(to, from, bytes); }
#endif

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
