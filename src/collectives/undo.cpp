#include "collectives/undo.hpp"

#include <sys/mman.h>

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

}  // namespace

void Undo::promise(const Region& region) {
  if (copy_.size() < used_ + region.bytes()) {
    // A coalesced call saves many regions, each of which would otherwise copy all before it.
    Bytes larger(std::max(used_ + region.bytes(), 2 * used_));
    prefer_huge_pages(larger);
    Region(copy_.data(), used_).read(0, used_, larger.data());
    copy_ = std::move(larger);
  }
  saved_.push_back({region, 0});
}

void Undo::save_promised(std::size_t bytes) {
  Saved& latest = saved_.back();
  const std::size_t more = latest.region.clip(latest.bytes, bytes - latest.bytes);
  latest.region.read(latest.bytes, more, copy_.data() + used_);
  latest.bytes += more;
  used_ += more;
}

void Undo::restore() {
  for (; !saved_.empty(); saved_.pop_back()) {
    const auto& [region, bytes] = saved_.back();
    used_ -= bytes;
    region.write(0, bytes, copy_.data() + used_);
  }
}

}  // namespace closeranks::internal
