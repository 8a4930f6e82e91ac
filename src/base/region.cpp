#include "base/region.hpp"

#include <array>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>

namespace closeranks::internal {
namespace {

using Axis = Array::Axis;

// Axes of extent 1 are dropped, so more than this would overflow the count.
constexpr std::size_t kMostAxes = 64;

template <bool Reading>
void move_bytes(std::byte* strided, std::byte* packed, std::size_t bytes) {
  copy_bytes(Reading ? packed : strided, Reading ? strided : packed, bytes);
}

template <bool Reading>
void move_runs(std::byte* strided, std::int64_t stride, std::byte* packed, std::size_t run,
               std::int64_t runs) {
  const auto loop = [&](auto run_bytes) {
    for (std::int64_t index = 0; index < runs; ++index) {
      move_bytes<Reading>(strided + index * stride, packed + index * run_bytes, run_bytes);
    }
  };
  // A constant size turns the copy into one load and one store.
  switch (run) {
    case 1:
      return loop(std::integral_constant<std::size_t, 1>());
    case 2:
      return loop(std::integral_constant<std::size_t, 2>());
    case 4:
      return loop(std::integral_constant<std::size_t, 4>());
    case 8:
      return loop(std::integral_constant<std::size_t, 8>());
    default:
      return loop(run);
  }
}

}  // namespace

/// Runs of adjacent bytes, repeated along as few axes as possible, innermost axis first.
struct Region::Layout {
  std::size_t run;
  std::size_t count = 0;
  std::array<Axis, kMostAxes> axes;

  std::span<Axis> used() { return {axes.data(), count}; }
};

Array Region::with_flipped_signs(Array array, std::uint16_t bytes) {
  if (bytes == 0 || array.count() == 0) return array;
  array.flipped_signs_ = bytes;
  array.contiguous_ = false;
  return array;
}

Region::Region(const Array& array)
    : data_(static_cast<std::byte*>(const_cast<void*>(array.data()))),
      bytes_(array.count() * array.item_size()),
      array_(&array),
      extent_(static_cast<std::int64_t>(array.count())),
      dim_(linear() ? 0 : -1),
      contiguous_(array.contiguous()) {}

Region::Region(const Array& array, int dim, std::int64_t start, std::int64_t extent)
    : Region(array) {
  dim_ = dim;
  extent_ = extent;
  bytes_ = array.item_size();
  for (int axis = 0; axis < ndim(); ++axis) bytes_ *= static_cast<std::size_t>(this->extent(axis));
  if (bytes_ == 0) {
    contiguous_ = true;
  } else if (!linear()) {
    data_ += start * array.axes()[static_cast<std::size_t>(dim)].stride;
    contiguous_ = (contiguous_ && dim == 0) || (array.flipped_signs_ == 0 && layout().count == 0);
  } else if (contiguous_) {
    data_ += static_cast<std::size_t>(start) * array.item_size();
  } else {
    skipped_ = static_cast<std::size_t>(start) * array.item_size();
  }
}

Region::Layout Region::layout() const {
  Layout layout;
  layout.run = array_->item_size();
  const auto axes = array_->axes();
  for (std::size_t index = axes.size(); index-- > 0;) {
    Axis axis = axes[index];
    if (!linear()) axis.extent = extent(static_cast<int>(index));
    if (axis.extent == 1) continue;
    Axis* inner = layout.count == 0 ? nullptr : &layout.axes[layout.count - 1];
    if (inner == nullptr && static_cast<std::size_t>(axis.stride) == layout.run) {
      layout.run *= static_cast<std::size_t>(axis.extent);
    } else if (inner != nullptr && axis.stride == inner->stride * inner->extent) {
      inner->extent *= axis.extent;
    } else {
      layout.axes.at(layout.count++) = axis;
    }
  }
  return layout;
}

template <bool Reading>
void Region::walk(std::size_t offset, std::size_t bytes, std::byte* packed) const {
  const Layout layout = this->layout();
  if (layout.count == 0) return move_bytes<Reading>(data_ + skipped_ + offset, packed, bytes);
  const std::size_t run = layout.run;
  std::size_t into_run = (skipped_ + offset) % run;
  auto runs_before = static_cast<std::int64_t>((skipped_ + offset) / run);
  std::array<std::int64_t, kMostAxes> index{};
  std::int64_t position = 0;
  for (std::size_t axis = 0; axis < layout.count; ++axis) {
    index[axis] = runs_before % layout.axes[axis].extent;
    runs_before /= layout.axes[axis].extent;
    position += index[axis] * layout.axes[axis].stride;
  }
  const Axis inner = layout.axes[0];
  while (true) {
    std::int64_t runs = 1;
    std::size_t moved = std::min(run - into_run, bytes);
    if (moved < run) {
      move_bytes<Reading>(data_ + position + into_run, packed, moved);
      into_run = 0;
    } else {
      runs = std::min(static_cast<std::int64_t>(bytes / run), inner.extent - index[0]);
      moved = static_cast<std::size_t>(runs) * run;
      move_runs<Reading>(data_ + position, inner.stride, packed, run, runs);
    }
    packed += moved;
    bytes -= moved;
    if (bytes == 0) return;
    index[0] += runs;
    position += runs * inner.stride;
    for (std::size_t axis = 0; index[axis] == layout.axes[axis].extent; ++axis) {
      position += layout.axes[axis + 1].stride - index[axis] * layout.axes[axis].stride;
      index[axis] = 0;
      ++index[axis + 1];
    }
  }
}

void Region::pack(std::size_t offset, std::size_t bytes, std::byte* to) const {
  walk<true>(offset, bytes, to);
  if (array_->flipped_signs_ != 0) flip_signs(offset, bytes, to, to);
}

void Region::unpack(std::size_t offset, std::size_t bytes, const std::byte* from) const {
  if (array_->flipped_signs_ == 0) return walk<false>(offset, bytes, const_cast<std::byte*>(from));
  std::array<std::byte, 4096> flipped;
  for (std::size_t done = 0; done < bytes; done += flipped.size()) {
    const std::size_t part = std::min(flipped.size(), bytes - done);
    flip_signs(offset + done, part, from + done, flipped.data());
    walk<false>(offset + done, part, flipped.data());
  }
}

// A range may start or end inside an element, whose size divides that of the pattern.
void Region::flip_signs(std::size_t offset, std::size_t bytes, const std::byte* from,
                        std::byte* to) const {
  std::array<std::byte, 16> pattern;
  for (std::size_t index = 0; index < pattern.size(); ++index) {
    const std::size_t within = (skipped_ + offset + index) % array_->item_size();
    pattern[index] = static_cast<std::byte>((array_->flipped_signs_ >> within & 1) << 7);
  }
  std::size_t done = 0;
  for (std::array<std::byte, pattern.size()> block; done + block.size() <= bytes;
       done += block.size()) {
    std::memcpy(block.data(), from + done, block.size());
    for (std::size_t index = 0; index < block.size(); ++index) block[index] ^= pattern[index];
    std::memcpy(to + done, block.data(), block.size());
  }
  for (; done < bytes; ++done) to[done] = from[done] ^ pattern[done % pattern.size()];
}

bool Region::same_as(const Region& other) const {
  if (data_ != other.data_ || bytes_ != other.bytes_ || skipped_ != other.skipped_) return false;
  if (contiguous_ || other.contiguous_) return contiguous_ == other.contiguous_;
  if (array_->flipped_signs_ != other.array_->flipped_signs_) return false;
  Layout mine = layout();
  Layout theirs = other.layout();
  return mine.run == theirs.run &&
         std::ranges::equal(mine.used(), theirs.used(), [](const Axis& left, const Axis& right) {
           return left.extent == right.extent && left.stride == right.stride;
         });
}

std::pair<std::intptr_t, std::intptr_t> Region::bounds() const {
  auto low = reinterpret_cast<std::intptr_t>(data_);
  if (contiguous_) return {low, low + static_cast<std::intptr_t>(bytes_)};
  Layout layout = this->layout();
  auto high = low + static_cast<std::intptr_t>(layout.run);
  for (const Axis& axis : layout.used()) {
    (axis.stride < 0 ? low : high) += (axis.extent - 1) * axis.stride;
  }
  return {low, high};
}

bool Region::may_overlap(const Region& other) const {
  if (bytes_ == 0 || other.bytes_ == 0) return false;
  const auto [my_low, my_high] = bounds();
  const auto [their_low, their_high] = other.bounds();
  return my_low < their_high && their_low < my_high;
}

bool Region::may_overlap_itself() const {
  if (contiguous_) return false;
  Layout layout = this->layout();
  std::ranges::sort(layout.used(), {}, [](const Axis& axis) { return std::abs(axis.stride); });
  auto covered = static_cast<std::int64_t>(layout.run);
  for (const Axis& axis : layout.used()) {
    if (std::abs(axis.stride) < covered) return true;
    covered += (axis.extent - 1) * std::abs(axis.stride);
  }
  return false;
}

std::vector<std::int64_t> Region::shape() const {
  std::vector<std::int64_t> extents(static_cast<std::size_t>(ndim()));
  for (int dim = 0; dim < ndim(); ++dim) extents[static_cast<std::size_t>(dim)] = extent(dim);
  return extents;
}

}  // namespace closeranks::internal
