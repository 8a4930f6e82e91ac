#include "collectives/undo.hpp"

namespace closeranks::internal {

void Undo::save(const Region& region) {
  if (copy_.size() < used_ + region.bytes()) {
    Bytes larger(used_ + region.bytes());
    Region(copy_.data(), used_).read(0, used_, larger.data());
    copy_ = std::move(larger);
  }
  region.read(0, region.bytes(), copy_.data() + used_);
  regions_.push_back(region);
  used_ += region.bytes();
}

void Undo::restore() {
  for (; !regions_.empty(); regions_.pop_back()) {
    const Region& region = regions_.back();
    used_ -= region.bytes();
    region.write(0, region.bytes(), copy_.data() + used_);
  }
}

}  // namespace closeranks::internal
