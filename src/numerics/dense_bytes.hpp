#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>

#include "base/region.hpp"
#include "closeranks/array.hpp"

namespace closeranks::internal {

/// An array's elements side by side: its own memory, or a copy if it is strided.
class DenseBytes {
 public:
  static DenseBytes to_read(const Array& array) {
    DenseBytes dense(array);
    if (dense.copy_) dense.region_.read(0, dense.region_.bytes(), dense.data());
    return dense;
  }

  /// What is written is sure to reach the array only after `flush`.
  static DenseBytes to_write(const Array& array) {
    if (!array.writable()) throw std::invalid_argument("the output is read-only");
    return DenseBytes(array);
  }

  std::byte* data() const { return copy_ ? copy_.get() : region_.at(0); }

  void flush() const {
    if (copy_) region_.write(0, region_.bytes(), data());
  }

 private:
  explicit DenseBytes(const Array& array) : region_(array) {
    if (!region_.contiguous()) copy_ = std::make_unique_for_overwrite<std::byte[]>(region_.bytes());
  }

  Region region_;
  std::unique_ptr<std::byte[]> copy_;
};

}  // namespace closeranks::internal
