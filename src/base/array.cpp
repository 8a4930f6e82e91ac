#include "closeranks/array.hpp"

#include "base/dtype.hpp"

namespace closeranks {

Array::Array(const void* data, DType dtype, std::span<const Axis> axes, std::size_t item_size)
    : data_(data),
      count_(1),
      item_size_(dtype == DType::opaque ? item_size : internal::item_size(dtype)),
      rank_(static_cast<std::uint16_t>(axes.size())),
      dtype_(dtype) {
  if (axes.size() > few_axes_.size()) many_axes_.resize(axes.size());
  Axis* kept = many_axes_.empty() ? few_axes_.data() : many_axes_.data();
  for (std::size_t index = axes.size(); index-- > 0;) {
    const Axis axis = kept[index] = axes[index];
    if (axis.extent != 1 && static_cast<std::size_t>(axis.stride) != count_ * item_size_) {
      contiguous_ = false;
    }
    // A count that is too large stays so, for validate_array() to refuse.
    if (__builtin_mul_overflow(count_, static_cast<std::size_t>(axis.extent), &count_)) {
      count_ = SIZE_MAX;
    }
  }
  if (count_ == 0) contiguous_ = true;
}

Array::Array(void* data, DType dtype, std::span<const Axis> axes, std::size_t item_size)
    : Array(static_cast<const void*>(data), dtype, axes, item_size) {
  writable_ = true;
}

Array Array::flattened() const {
  Array flat = *this;
  flat.flat_ = true;
  return flat;
}

Array Array::labelled(std::uint32_t label) const {
  Array array = *this;
  if (dtype_ == DType::opaque) array.label_ = label;
  return array;
}

std::int64_t Array::item_size_of(DType dtype) {
  return static_cast<std::int64_t>(internal::item_size(dtype));
}

}  // namespace closeranks
