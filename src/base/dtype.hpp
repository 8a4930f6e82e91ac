#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "closeranks/array.hpp"
#include "closeranks/types.hpp"

namespace closeranks::internal {

/// Zero for DType::opaque, whose size belongs to the array.
std::size_t item_size(DType dtype);

/// Dtypes have NumPy's names, operators the ones that the Python API takes.
std::string_view name_of(DType dtype);
std::string_view name_of(Op op);
/// The dtype's name, which for DType::opaque includes the size.
std::string dtype_text(DType dtype, std::size_t item_size);
inline std::string dtype_text(const Array& array) {
  return dtype_text(array.dtype(), array.item_size());
}

/// DType::opaque for a name that is not listed.
DType dtype_named(std::string_view name);
/// Throws std::invalid_argument for a name that is not listed.
Op op_named(std::string_view name);

}  // namespace closeranks::internal
