#pragma once

#include <array>
#include <span>
#include <stdexcept>
#include <string>

#include "base/dtype.hpp"
#include "base/hash.hpp"
#include "collectives/call.hpp"

// For calls of which only the shapes and dtypes are known: those on a device, or being compiled.
namespace closeranks::internal {

inline ItemType item_type_named(std::string_view name, std::size_t item_size) {
  const DType dtype = dtype_named(name);
  return {dtype, dtype == DType::opaque ? static_cast<std::uint32_t>(hash_text(name)) : 0,
          item_size};
}

inline Array row_major(void* data, ItemType item, std::span<const std::int64_t> shape) {
  std::array<Array::Axis, 64> axes;
  if (shape.size() > axes.size()) throw std::invalid_argument("an array may have at most 64 dims");
  auto stride = static_cast<std::int64_t>(item.size);
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    axes[axis] = {shape[axis], stride};
  }
  const Array array(data, item.dtype, {axes.data(), shape.size()}, item.size);
  return item.dtype == DType::opaque ? array.labelled(item.label) : array;
}

/// An array with no elements behind it. It may be validated, or be in a call with a ShapeCheck.
inline Array shape_only(ItemType item, std::span<const std::int64_t> shape) {
  static std::max_align_t never_read;
  return row_major(&never_read, item, shape);
}

/// As Call::custom, ends the call once the ranks have compared their arguments and kinds of device.
class ShapeCheck final : public CustomCollective {
 public:
  explicit ShapeCheck(std::string device) : device_(std::move(device)) {}

  std::uint64_t digest() const override { return hash_text(device_); }
  std::map<std::string, std::string> fields() const override { return {{"device", device_}}; }
  Task run(CollectiveContext& /*context*/, std::uint64_t largest_aux) override {
    largest_piece_ = largest_aux;
    co_return;
  }

  /// In bytes, over all ranks, for a call that does not reduce and has been checked.
  std::uint64_t largest_piece() const { return largest_piece_; }

 private:
  std::string device_;
  std::uint64_t largest_piece_ = 0;
};

}  // namespace closeranks::internal
