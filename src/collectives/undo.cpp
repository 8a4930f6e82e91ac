#include "collectives/undo.hpp"

namespace closeranks::internal {

void Undo::promise(const Region& region) {
  if (copy_.size() < used_ + region.bytes()) {
    Bytes larger(used_ + region.bytes());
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
