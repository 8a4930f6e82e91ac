#pragma once

#include <array>
#include <cstddef>

namespace closeranks::internal {

/// Copies a broadcast's pieces into the root's slots. A slot's lines were last held by the readers.
/// If those are far away, taking the lines back costs more than writing past the caches. Under a
/// hypervisor nothing tells how far they are, and it changes, so both ways are timed now and then.
class AdaptiveCopy {
 public:
  void copy(std::byte* slot, const std::byte* from, std::size_t bytes);

 private:
  unsigned pieces_ = 0;
  bool streams_ = false;
  /// The best of the present trial, in seconds per byte: through the caches, and past them.
  std::array<double, 2> costs_{};
};

}  // namespace closeranks::internal
