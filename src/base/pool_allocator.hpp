#pragma once

#include <cstddef>
#include <new>

namespace closeranks::internal {

void* allocate_pooled(std::size_t bytes);
void free_pooled(void* block, std::size_t bytes);
void free_spare_blocks();

/// For message buffers. It does not zero them, and keeps a few middling ones for reuse: malloc
/// would hand those back to the kernel after each call, and fault them in again for the next.
template <class T>
struct PoolAllocator {
  using value_type = T;

  PoolAllocator() = default;
  template <class Other>
  explicit PoolAllocator(const PoolAllocator<Other>& /*other*/) {}

  T* allocate(std::size_t count) { return static_cast<T*>(allocate_pooled(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) { free_pooled(block, count * sizeof(T)); }
  void construct(T* /*place*/) {}
  void construct(T* place, const T& value) { new (place) T(value); }
  bool operator==(const PoolAllocator&) const = default;
};

}  // namespace closeranks::internal
