#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "closeranks/array.hpp"

// The small two-dimensional arguments. The checks throw std::invalid_argument, and read no value.
namespace closeranks::internal {

struct Shape2 {
  std::size_t rows;
  std::size_t columns;
};

Shape2 matrix_shape(const Array& array, const char* name, const char* meaning);
void require_shape(const Array& array, const char* name, Shape2 shape, const char* meaning);
/// Also that it is float32, bfloat16 or float16.
Shape2 rows_shape(const Array& array, const char* name, const char* meaning);

void require_integers(const Array& array, const char* name);
void require_floats(const Array& array, const char* name);
void require_flags(const Array& array, const char* name);

/// In row-major order, from an array that has passed the matching one of those.
std::vector<std::int64_t> read_integers(const Array& array);
std::vector<float> read_floats(const Array& array);
std::vector<std::uint8_t> read_flags(const Array& array);

}  // namespace closeranks::internal
