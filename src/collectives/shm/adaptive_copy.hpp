#pragma once

#include <array>
#include <cstddef>

namespace closeranks::internal {

/// Copies a broadcast's pieces into the root's slots, whose cache lines the readers held last. If
/// the readers' cores are far away, non-temporal stores are faster than ordinary ones. Under a
/// hypervisor the distance is unknown and changes, so both kinds of store are timed now and then.
class AdaptiveCopy {
 public:
  void copy(std::byte* slot, const std::byte* from, std::size_t bytes);

 private:
  unsigned pieces_ = 0;
  bool streams_ = false;
  /// The best of the present trial, in seconds per byte: ordinary, and non-temporal.
  std::array<double, 2> costs_{};
};

}  // namespace closeranks::internal
