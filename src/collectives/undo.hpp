#pragma once

#include <vector>

#include "base/region.hpp"
#include "base/serialize.hpp"

namespace closeranks::internal {

/// A copy of memory that is about to be overwritten. Between calls, all communicators of a process
/// share the room for one large copy, of at most 256 MiB.
class Undo {
 public:
  void save(const Region& region) {
    reserve(region.bytes());
    saved_.push_back({region, used_, 0});
    save_promised(region.bytes());
  }
  /// save() in stages, for an algorithm that has each stage in its cache anyway. promise() makes
  /// room that starts a cache line, and save_promised() extends the copy to the region's first
  /// `bytes`.
  void promise(const Region& region);
  void save_promised(std::size_t bytes);
  /// For a caller that writes the promised copy itself.
  std::byte* promised_room() { return copy_.data() + saved_.back().start; }
  /// That caller has extended the copy to the region's first `bytes`.
  void note_saved(std::size_t bytes);
  /// Puts everything back as it was before it was first saved.
  void restore();
  void forget() {
    saved_.clear();
    used_ = 0;
    if (copy_.size() > kLargestOwnRoom) share_room();
  }
  /// Makes room for `bytes` more, so that saving them cannot fail.
  void reserve(std::size_t bytes);
  /// Frees the shared room too.
  void free_memory();

 private:
  struct Saved {
    Region region;
    std::size_t start;  ///< In `copy_`.
    std::size_t bytes;
  };

  static constexpr std::size_t kLargestOwnRoom = 256 << 10;

  void share_room();

  std::vector<Saved> saved_;
  Bytes copy_;
  std::size_t used_ = 0;
};

}  // namespace closeranks::internal
