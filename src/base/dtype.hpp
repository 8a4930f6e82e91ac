#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "closeranks/array.hpp"
#include "closeranks/types.hpp"

namespace closeranks::internal {

inline constexpr Wire kLastWire = Wire::int8;

/// Zero for DType::opaque, whose size belongs to the array.
std::size_t item_size(DType dtype);

/// Dtypes have NumPy's names, operators the ones that the Python API takes.
std::string_view name_of(DType dtype);
std::string_view name_of(Op op);
std::string_view name_of(Wire wire);

/// All that is known about an array's elements.
struct ItemType {
  static ItemType of(const Array& array) {
    return {array.dtype(), array.label(), array.item_size()};
  }

  bool operator==(const ItemType&) const = default;
  std::string text() const;

  DType dtype;
  std::uint32_t label;
  std::uint64_t size;
};

/// DType::opaque for a name that is not listed.
DType dtype_named(std::string_view name);
/// Throws std::invalid_argument for a name that is not listed.
Op op_named(std::string_view name);
/// Throws std::invalid_argument unless `name` is that of an 8-bit format, which "none" is not.
Wire wire_named(std::string_view name);

}  // namespace closeranks::internal
