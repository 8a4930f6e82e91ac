#pragma once

#include <array>
#include <span>
#include <stdexcept>

#include "api/internal.hpp"
#include "closeranks/array.hpp"

namespace closeranks::python {

/// The Array whose axis `dim` is axis_at(dim).
template <class AxisAt>
Array make_array(void* data, bool writable, internal::ItemType type, int ndim, AxisAt&& axis_at) {
  constexpr int kMostAxes = 64;
  std::array<Array::Axis, kMostAxes> axes;
  if (ndim < 0 || ndim > kMostAxes) {
    throw std::invalid_argument("an array may have at most 64 dims");
  }
  for (int dim = 0; dim < ndim; ++dim) axes[dim] = axis_at(dim);
  const std::span<const Array::Axis> used(axes.data(), ndim);
  Array array = writable ? Array(data, type.dtype, used, type.size)
                         : Array(static_cast<const void*>(data), type.dtype, used, type.size);
  if (type.dtype == DType::opaque) array = array.labelled(type.label);
  return array;
}

}  // namespace closeranks::python
