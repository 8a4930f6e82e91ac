#pragma once

#include <cstddef>
#include <span>

#include "base/region.hpp"

namespace closeranks::internal {

/// What reduce_scatterv() sends for a run of elements, and how the owner finishes them.
class PartialFormat {
 public:
  /// Runs start at multiples of this many elements.
  static constexpr std::size_t kGrain = 128;

  virtual std::size_t item_size() const = 0;
  /// The size of what `host` sends, and of what this host makes for one of its own ranks.
  virtual std::size_t sent_bytes(int host, std::size_t count) const = 0;
  virtual std::size_t kept_bytes(std::size_t count) const = 0;
  virtual std::size_t result_bytes(std::size_t count) const = 0;
  /// Whether this host's partials are simply this rank's input.
  virtual bool same_as_input() const = 0;

  /// A run within the `total` elements that `partials` is laid out for.
  struct Run {
    std::byte* partials;
    std::size_t first;
    std::size_t count;
    std::size_t total;
    bool kept;
  };
  /// Reduces the run of each rank of this host, which lies at `position` in that rank's slot.
  virtual void make(std::size_t position, const Run& run) = 0;

  /// Reduces the `count` elements of each host's partials into `result`.
  virtual void finish(std::span<const std::byte* const> by_host, std::size_t count,
                      const Region& result) = 0;

 protected:
  ~PartialFormat() = default;
};

}  // namespace closeranks::internal
