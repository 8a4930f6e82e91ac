#pragma once

#include <cstddef>
#include <string_view>

#include "closeranks/types.hpp"

namespace closeranks::internal {

/// Zero for DType::opaque, whose size belongs to the array.
std::size_t item_size(DType dtype);

/// Dtypes have NumPy's names, operators the ones that the Python API takes.
std::string_view name_of(DType dtype);
std::string_view name_of(Op op);

/// DType::opaque for a name that is not listed.
DType dtype_named(std::string_view name);
/// Throws std::invalid_argument for a name that is not listed.
Op op_named(std::string_view name);

}  // namespace closeranks::internal
