#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "closeranks/types.hpp"

namespace closeranks {

namespace internal {
class Region;
}  // namespace internal

#pragma GCC visibility push(default)

/// A view of the caller's memory. One made from a pointer to const is never written.
class Array {
 public:
  struct Axis {
    std::int64_t extent;
    std::int64_t stride;  ///< In bytes.
  };

  /// No array: what a rank passes for an argument that only the root needs.
  Array() = default;

  /// `count` adjacent elements.
  template <class T>
  Array(T* data, std::size_t count, DType dtype)
      : Array(data, dtype, {{{static_cast<std::int64_t>(count), item_size_of(dtype)}}}) {}

  template <class T>
  requires std::is_trivially_copyable_v<T> Array(T* data, std::size_t count)
      : data_(data),
        count_(count),
        item_size_(sizeof(T)),
        rank_(1),
        dtype_(dtype_of<std::remove_const_t<T>>()),
        writable_(!std::is_const_v<T>),
        few_axes_{{{static_cast<std::int64_t>(count), sizeof(T)}}} {}

  /// The elements of a std::vector, std::array or std::span.
  template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range> Array(Range&& range)  // NOLINT(*-overload)
      : Array(std::ranges::data(range), std::ranges::size(range)) {}

  /// Any shape and strides, outermost axis first. Only DType::opaque needs an `item_size`.
  Array(void* data, DType dtype, std::span<const Axis> axes, std::size_t item_size = 0);
  Array(const void* data, DType dtype, std::span<const Axis> axes, std::size_t item_size = 0);

  /// The same elements in row-major order, regarded as having one dimension.
  Array flattened() const;

  /// The same array, with a number that tells its opaque type from others of the same size.
  Array labelled(std::uint32_t label) const;

  const void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  std::size_t item_size() const { return item_size_; }
  std::uint32_t label() const { return label_; }
  std::size_t count() const { return count_; }
  std::span<const Axis> axes() const {
    return many_axes_.empty() ? std::span(few_axes_.data(), rank_) : std::span(many_axes_);
  }
  bool present() const { return item_size_ != 0; }
  bool writable() const { return writable_; }
  bool contiguous() const { return contiguous_; }
  bool flat() const { return flat_; }

 private:
  friend class internal::Region;

  static std::int64_t item_size_of(DType dtype);

  const void* data_ = nullptr;
  std::size_t count_ = 0;
  std::size_t item_size_ = 0;
  std::uint16_t rank_ = 0;
  std::uint16_t flipped_signs_ = 0;
  std::uint32_t label_ = 0;
  DType dtype_ = DType::opaque;
  bool writable_ = false;
  bool contiguous_ = true;
  bool flat_ = false;
  std::array<Axis, 4> few_axes_{};
  std::vector<Axis> many_axes_;
};

/// One array for each rank: either a list, or the slices of one array along a dimension.
class Pieces {
 public:
  Pieces() = default;

  /// `splits[r]` is the extent of rank r's slice. Without splits the slices are equal.
  /// A negative `dim` counts from the last.
  Pieces(Array whole, int dim = 0, std::vector<std::int64_t> splits = {})
      : whole_(std::move(whole)), dim_(dim), splits_(std::move(splits)) {}

  template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range> &&
      std::is_trivially_copyable_v<std::ranges::range_value_t<Range>>
      Pieces(Range&& range)  // NOLINT(*-overload)
      : whole_(range) {}

  static Pieces of(std::vector<Array> list) {
    Pieces pieces;
    pieces.list_ = std::move(list);
    return pieces;
  }

  const Array& whole() const { return whole_; }
  int dim() const { return dim_; }
  const std::vector<std::int64_t>& splits() const { return splits_; }
  const std::vector<Array>& list() const { return list_; }

 private:
  Array whole_;
  int dim_ = 0;
  std::vector<std::int64_t> splits_;
  std::vector<Array> list_;
};

#pragma GCC visibility pop

}  // namespace closeranks
