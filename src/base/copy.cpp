#include "base/copy.hpp"

namespace closeranks::internal {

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
