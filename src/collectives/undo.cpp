#include "collectives/undo.hpp"

#include <sys/mman.h>

#include <mutex>

#include "base/handles.hpp"
#include "base/system.hpp"

namespace closeranks::internal {
namespace {

void prefer_huge_pages(Bytes& memory) {
  constexpr std::size_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(memory.data());
  const std::size_t skipped = round_up(start, kHugePage) - start;
  if (memory.size() < skipped + kHugePage) return;
  madvise(memory.data() + skipped, (memory.size() - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

class SharedRoom {
 public:
  Bytes take() {
    const std::lock_guard lock(mutex_);
    return std::move(room_);
  }
  void offer(Bytes room) {
    constexpr std::size_t kLargestKept = (256 << 20) + kCacheLine;
    const std::lock_guard lock(mutex_);
    if (room.size() > room_.size() && room.size() <= kLargestKept) room_.swap(room);
  }

 private:
  std::mutex mutex_;
  Bytes room_;
};

}  // namespace

void Undo::reserve(std::size_t bytes) {
  if (copy_.size() >= used_ + bytes) return;
  // A coalesced call saves many regions, each of which would otherwise copy all before it.
  const std::size_t wanted = std::max(used_ + bytes, 2 * used_);
  Bytes larger = wanted > kLargestOwnRoom ? per_process<SharedRoom>().take() : Bytes();
  if (larger.size() < used_ + bytes) {
    larger = Bytes();
    larger.resize(wanted);
    prefer_huge_pages(larger);
  }
  Region(copy_.data(), used_).read(0, used_, larger.data());
  copy_ = std::move(larger);
}

void Undo::share_room() { per_process<SharedRoom>().offer(std::exchange(copy_, {})); }

void Undo::free_memory() {
  *this = {};
  per_process<SharedRoom>().take();
}

void Undo::promise(const Region& region) {
  reserve(region.bytes() + kCacheLine);
  used_ += -reinterpret_cast<std::uintptr_t>(copy_.data() + used_) % kCacheLine;
  saved_.push_back({region, used_, 0});
}

void Undo::save_promised(std::size_t bytes) {
  const auto& [region, start, done] = saved_.back();
  region.read(done, region.clip(done, bytes - done), copy_.data() + start + done);
  note_saved(bytes);
}

void Undo::note_saved(std::size_t bytes) {
  Saved& latest = saved_.back();
  const std::size_t more = latest.region.clip(latest.bytes, bytes - latest.bytes);
  latest.bytes += more;
  used_ += more;
}

void Undo::restore() {
  for (; !saved_.empty(); saved_.pop_back()) {
    const auto& [region, start, bytes] = saved_.back();
    region.write(0, bytes, copy_.data() + start);
  }
  forget();
}

}  // namespace closeranks::internal
