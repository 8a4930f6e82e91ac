#include "base/pool_allocator.hpp"

#include <array>
#include <atomic>

namespace closeranks::internal {
namespace {

// Above the largest eager message, of which thousands may be queued.
constexpr std::size_t kSmallestPooled = 17 << 10;
constexpr std::size_t kPooledBytes = 272 << 10;

std::array<std::atomic<void*>, 8> spare_blocks{};

// Reuse would hide overruns from the address sanitizer.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kPooling = false;
#else
constexpr bool kPooling = true;
#endif

bool pooled(std::size_t bytes) {
  return kPooling && bytes >= kSmallestPooled && bytes <= kPooledBytes;
}

}  // namespace

void* allocate_pooled(std::size_t bytes) {
  if (!pooled(bytes)) return ::operator new(bytes);
  for (std::atomic<void*>& spare : spare_blocks) {
    if (void* block = spare.exchange(nullptr)) return block;
  }
  return ::operator new(kPooledBytes);
}

void free_pooled(void* block, std::size_t bytes) {
  for (std::size_t index = 0; pooled(bytes) && index < spare_blocks.size(); ++index) {
    void* vacant = nullptr;
    if (spare_blocks[index].compare_exchange_strong(vacant, block)) return;
  }
  ::operator delete(block);
}

void free_spare_blocks() {
  for (std::atomic<void*>& spare : spare_blocks) ::operator delete(spare.exchange(nullptr));
}

}  // namespace closeranks::internal
