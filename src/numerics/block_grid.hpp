#pragma once

#include <algorithm>
#include <cstddef>

namespace closeranks::internal {

/// Rows and columns, which lie along the last two dimensions.
struct Extents {
  std::size_t rows;
  std::size_t columns;
};

/// Which scale each value has, where blocks start afresh in each matrix. A *run* is one row of one
/// matrix. After a gather along the last dimension, `side_by_side` matrices share each row.
class BlockGrid {
 public:
  BlockGrid(Extents matrix, Extents block, std::size_t side_by_side = 1)
      : matrix_{block.rows == 1 ? 1 : matrix.rows, matrix.columns},
        block_{std::min(block.rows, matrix_.rows), std::min(block.columns, matrix.columns)},
        side_by_side_(block.rows == 1 ? 1 : side_by_side) {}

  /// No larger than the matrix.
  Extents block() const { return block_; }
  std::size_t run_length() const { return matrix_.columns; }
  std::size_t blocks_across() const { return (matrix_.columns - 1) / block_.columns + 1; }
  std::size_t blocks_down() const { return (matrix_.rows - 1) / block_.rows + 1; }

  bool fits(std::size_t values, std::size_t scales) const {
    if (matrix_.rows == 0 || matrix_.columns == 0 || side_by_side_ == 0) return false;
    const std::size_t runs = values / matrix_.columns;
    return values % matrix_.columns == 0 && runs % matrix_.rows == 0 &&
           runs / matrix_.rows % side_by_side_ == 0 &&
           scales == runs / matrix_.rows * blocks_down() * blocks_across();
  }

  std::size_t first_scale_of(std::size_t run) const {
    const std::size_t row = run / side_by_side_;
    const std::size_t down = row / matrix_.rows * blocks_down() + row % matrix_.rows / block_.rows;
    return (down * side_by_side_ + run % side_by_side_) * blocks_across();
  }

  /// The height of the blocks whose top row is `row`.
  std::size_t height_at(std::size_t row) const {
    return std::min(block_.rows, matrix_.rows - row % matrix_.rows);
  }

 private:
  Extents matrix_;
  Extents block_;
  std::size_t side_by_side_;
};

}  // namespace closeranks::internal
