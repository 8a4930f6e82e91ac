#include "parallel/experts/row_memory.hpp"

#include <algorithm>
#include <list>
#include <mutex>
#include <new>

#include "base/handles.hpp"
#include "base/system.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kMostSpareBlocks = 4;
constexpr std::align_val_t kRowAlignment{kCacheLine};

class SpareBlocks {
 public:
  struct Block {
    std::byte* data;
    std::size_t bytes;
  };

  Block take(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(blocks_, [bytes](const Block& block) {
      return block.bytes >= bytes && block.bytes / 2 <= bytes + kCacheLine;
    });
    if (found == blocks_.end()) {
      // The next batch is likely to be about as large.
      const std::size_t roomy = bytes + bytes / 4 + kCacheLine;
      return {static_cast<std::byte*>(::operator new(roomy, kRowAlignment)), roomy};
    }
    const Block block = *found;
    blocks_.erase(found);
    return block;
  }

  void give_back(Block block) {
    const std::lock_guard lock(mutex_);
    blocks_.push_front(block);
    if (blocks_.size() <= kMostSpareBlocks) return;
    ::operator delete(blocks_.back().data, kRowAlignment);
    blocks_.pop_back();
  }

 private:
  std::mutex mutex_;
  std::list<Block> blocks_;
};

}  // namespace

std::shared_ptr<std::byte> allocate_rows(std::size_t bytes) {
  const SpareBlocks::Block block = per_process<SpareBlocks>().take(bytes);
  return {block.data,
          [block](std::byte* /*data*/) { per_process<SpareBlocks>().give_back(block); }};
}

}  // namespace closeranks::internal
