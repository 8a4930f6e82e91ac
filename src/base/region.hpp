#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/copy.hpp"
#include "closeranks/array.hpp"

namespace closeranks::internal {

/// An array, or a slice of one, as the sequence of its bytes in row-major order. Algorithms read
/// and write ranges of that sequence, so strided arrays need no full-size copy. It refers to the
/// Array, which must outlive it.
class Region {
 public:
  Region() = default;
  Region(std::byte* data, std::size_t bytes) : data_(data), bytes_(bytes) {}
  explicit Region(const Array& array);
  /// The indices [start, start + extent) along `dim`.
  Region(const Array& array, int dim, std::int64_t start, std::int64_t extent);

  /// An array whose values have other signs than its memory, as torch's negated and conjugated
  /// views do. Bit i of `bytes` inverts the top bit of each element's byte i, in read() and
  /// write(). Such an array is not contiguous(), so no algorithm uses its memory directly.
  static Array with_flipped_signs(Array array, std::uint16_t bytes);

  std::size_t bytes() const { return bytes_; }
  /// How many of the `limit` bytes from `offset` on exist.
  std::size_t clip(std::size_t offset, std::size_t limit) const {
    return offset < bytes_ ? std::min(limit, bytes_ - offset) : 0;
  }
  /// Those bytes as a region, which has no shape.
  Region range(std::size_t offset, std::size_t limit) const {
    Region part = *this;
    part.bytes_ = clip(offset, limit);
    if (part.bytes_ == 0) return {};
    if (contiguous_) part.data_ += offset;
    if (!contiguous_) part.skipped_ += offset;
    return part;
  }
  bool contiguous() const { return contiguous_; }
  /// Only for a contiguous region.
  std::byte* at(std::size_t offset) const { return data_ + offset; }

  void read(std::size_t offset, std::size_t bytes, std::byte* to) const {
    if (bytes == 0) return;
    if (!contiguous_) return pack(offset, bytes, to);
    copy_bytes(to, at(offset), bytes);
  }
  void write(std::size_t offset, std::size_t bytes, const std::byte* from) const {
    if (bytes == 0) return;
    if (!contiguous_) return unpack(offset, bytes, from);
    copy_bytes(at(offset), from, bytes);
  }

  /// Whether both are the same bytes in the same order.
  bool same_as(const Region& other) const;
  /// The address of its lowest byte, and the one after its highest.
  std::pair<std::intptr_t, std::intptr_t> bounds() const;
  /// Errs on the side of yes for strided regions that interleave.
  bool may_overlap(const Region& other) const;
  /// Whether two of its elements may share memory, as in a broadcast view.
  bool may_overlap_itself() const;

  /// Flat and 0-d arrays have one dimension. Only for a region made from an Array.
  int ndim() const { return linear() ? 1 : static_cast<int>(array_->axes().size()); }
  std::int64_t extent(int dim) const {
    return dim == dim_ ? extent_ : array_->axes()[static_cast<std::size_t>(dim)].extent;
  }
  std::vector<std::int64_t> shape() const;

 private:
  struct Layout;

  bool linear() const { return array_->flat() || array_->axes().empty(); }
  Layout layout() const;
  void pack(std::size_t offset, std::size_t bytes, std::byte* to) const;
  void unpack(std::size_t offset, std::size_t bytes, const std::byte* from) const;
  void flip_signs(std::size_t offset, std::size_t bytes, const std::byte* from,
                  std::byte* to) const;
  template <bool Reading>
  void walk(std::size_t offset, std::size_t bytes, std::byte* packed) const;

  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
  std::size_t skipped_ = 0;  ///< Where a slice of a flat, strided array starts in its sequence.
  const Array* array_ = nullptr;
  std::int64_t extent_ = 0;
  int dim_ = -1;
  bool contiguous_ = true;
};

}  // namespace closeranks::internal
