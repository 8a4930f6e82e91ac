#pragma once

#include <vector>

#include "base/region.hpp"
#include "base/wire.hpp"

namespace closeranks::internal {

/// A copy of memory that is about to be overwritten. Its room is kept for the next call.
class Undo {
 public:
  void save(const Region& region);
  /// Puts everything back as it was before it was first saved.
  void restore();
  void forget() {
    regions_.clear();
    used_ = 0;
  }

 private:
  std::vector<Region> regions_;
  Bytes copy_;
  std::size_t used_ = 0;
};

}  // namespace closeranks::internal
