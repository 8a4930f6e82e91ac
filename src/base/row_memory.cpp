#include "base/row_memory.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <new>
#include <utility>

#include "base/handles.hpp"
#include "base/system.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kMostSpareRowBytes = 256 << 20;
constexpr std::align_val_t kRowAlignment{kCacheLine};

/// Making the pool allocates, which a process that never dispatches must not risk as it closes.
std::atomic<bool> has_spare_rows{false};

class SpareRows {
 public:
  struct Block {
    std::byte* data = nullptr;
    std::size_t bytes = 0;
    std::uint64_t releases = 0;  ///< How many there had been when it was allocated.
  };

  Block take(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(blocks_, [bytes](const Block& block) {
      return block.bytes > bytes && block.bytes / 2 <= bytes + kCacheLine;
    });
    if (found != blocks_.end()) {
      std::rotate(found, found + 1, blocks_.end());
      return std::exchange(blocks_.back(), {});
    }
    // The next batch is likely to be about as large.
    const std::size_t exact = bytes + kCacheLine;
    const std::size_t roomy = std::max(exact, std::min(exact + bytes / 4, kMostSpareRowBytes));
    try {
      return allocate(roomy);
    } catch (const std::bad_alloc&) {
      trim(0);
      return allocate(exact);
    }
  }

  void give_back(Block block) {
    const std::lock_guard lock(mutex_);
    if (block.releases != releases_ || block.bytes > kMostSpareRowBytes) return discard(block);
    discard(blocks_.back());
    std::shift_right(blocks_.begin(), blocks_.end(), 1);
    blocks_.front() = block;
    trim(kMostSpareRowBytes);
  }

  void release() {
    const std::lock_guard lock(mutex_);
    ++releases_;
    trim(0);
  }

 private:
  Block allocate(std::size_t bytes) const {
    return {static_cast<std::byte*>(::operator new(bytes, kRowAlignment)), bytes, releases_};
  }

  static void discard(Block& block) {
    ::operator delete(std::exchange(block, {}).data, kRowAlignment);
  }

  void trim(std::size_t most_bytes) {
    std::size_t total = 0;
    for (Block& block : blocks_) {
      total += block.bytes;
      if (total > most_bytes) discard(block);
    }
  }

  std::mutex mutex_;
  std::array<Block, 4> blocks_;  ///< The newest first.
  std::uint64_t releases_ = 0;
};

}  // namespace

std::shared_ptr<std::byte> allocate_rows(std::size_t bytes) {
  const SpareRows::Block block = per_process<SpareRows>().take(bytes);
  has_spare_rows.store(true, std::memory_order_relaxed);
  return {block.data, [block](std::byte* /*data*/) { per_process<SpareRows>().give_back(block); }};
}

void release_spare_rows() {
  if (has_spare_rows.load(std::memory_order_relaxed)) per_process<SpareRows>().release();
}

}  // namespace closeranks::internal
