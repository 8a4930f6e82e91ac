#include "parallel/experts/tables.hpp"

#include "base/dtype.hpp"
#include "base/region.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/check/validate.hpp"
#include "numerics/subtrees.hpp"
#include "numerics/wire_codec.hpp"

namespace closeranks::internal {
namespace {

template <class Stored, class Wanted = Stored>
std::vector<Wanted> read_as(const Array& array) {
  std::vector<Stored> items(array.count());
  const Region region(array);
  region.read(0, region.bytes(), reinterpret_cast<std::byte*>(items.data()));
  if constexpr (std::is_same_v<Stored, Wanted>) {
    return items;
  } else {
    return {items.begin(), items.end()};
  }
}

[[noreturn]] void throw_wrong_dtype(const Array& array, const char* name, const char* wanted) {
  throw TypeError(concat(name, " must be ", wanted, ", not ", ItemType::of(array).text()));
}

}  // namespace

Shape2 matrix_shape(const Array& array, const char* name, const char* meaning) {
  validate_array(array, name);
  const std::vector<std::int64_t> shape = Region(array).shape();
  if (shape.size() != 2) {
    throw std::invalid_argument(
        concat(name, " must have the shape ", meaning, ", not ", shape_text(shape)));
  }
  return {static_cast<std::size_t>(shape[0]), static_cast<std::size_t>(shape[1])};
}

void require_shape(const Array& array, const char* name, Shape2 shape, const char* meaning) {
  const Shape2 found = matrix_shape(array, name, meaning);
  if (found.rows == shape.rows && found.columns == shape.columns) return;
  throw std::invalid_argument(concat(name, " must have the shape ", meaning, ", which is (",
                                     shape.rows, ", ", shape.columns, "), not ",
                                     shape_text(Region(array).shape())));
}

Shape2 rows_shape(const Array& array, const char* name, const char* meaning) {
  const Shape2 shape = matrix_shape(array, name, meaning);
  if (!WireCodec::takes(array.dtype()))
    throw_wrong_dtype(array, name, "float32, bfloat16 or float16");
  return shape;
}

void require_integers(const Array& array, const char* name) {
  if (array.dtype() == DType::int32 || array.dtype() == DType::int64) return;
  throw_wrong_dtype(array, name, "int32 or int64");
}

void require_floats(const Array& array, const char* name) {
  if (array.dtype() == DType::float64 || WireCodec::takes(array.dtype())) return;
  throw_wrong_dtype(array, name, "floats of 16 to 64 bits");
}

void require_flags(const Array& array, const char* name) {
  validate_array(array, name);
  if (array.dtype() != DType::boolean) throw_wrong_dtype(array, name, "bool");
}

std::vector<std::int64_t> read_integers(const Array& array) {
  if (array.dtype() == DType::int64) return read_as<std::int64_t>(array);
  return read_as<std::int32_t, std::int64_t>(array);
}

std::vector<float> read_floats(const Array& array) {
  if (array.dtype() == DType::float32) return read_as<float>(array);
  if (array.dtype() == DType::float64) return read_as<double, float>(array);
  const std::vector<std::uint16_t> narrow = read_as<std::uint16_t>(array);
  std::vector<float> wide(narrow.size());
  const Subtree alone{0, 1, true, reinterpret_cast<const std::byte*>(narrow.data())};
  if (wide.empty()) return wide;
  SubtreeReducer(Isa::portable, array.dtype(), Op::sum)
      .accumulate({&alone, 1}, wide.size(), reinterpret_cast<std::byte*>(wide.data()));
  return wide;
}

std::vector<std::uint8_t> read_flags(const Array& array) { return read_as<std::uint8_t>(array); }

}  // namespace closeranks::internal
