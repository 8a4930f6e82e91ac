#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace closeranks::internal {

void copy_in_vectors(void* to, const void* from, std::size_t bytes);

/// memcpy that writes past the caches, where the CPU can. The bytes are visible when it returns.
void stream_bytes(void* to, const void* from, std::size_t bytes);

struct Copy {
  std::byte* to;
  const std::byte* from;
};

/// stream_bytes() twice, among ranges that lie apart. The copies go line by line in turn, so that
/// the waits for their memory overlap.
void stream_both(Copy first, Copy second, std::size_t bytes);

/// Copies to two targets in one pass. If `streams`, it writes the second as stream_bytes() does.
void copy_twice(std::byte* first, std::byte* second, const std::byte* from, std::size_t bytes,
                bool streams);

/// memcpy for data. Above 2 KiB glibc uses `rep movsb`, which on AMD's Zen 3 is twenty times slower
/// when the target lies just past the source within a page.
inline void copy_bytes(void* to, const void* from, std::size_t bytes) {
  const auto lead =
      (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % 4096;
  if (bytes > 2048 && lead != 0 && lead < 32) return copy_in_vectors(to, from, bytes);
  std::memcpy(to, from, bytes);
}

}  // namespace closeranks::internal
