#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "closeranks/array.hpp"
#include "closeranks/types.hpp"

// Values are float32, bfloat16 or float16. Arrays may have any strides, but input and output must
// not overlap. A bad argument throws TypeError or std::invalid_argument. The bits are the same on
// every CPU. With a `seed`, rounding is stochastic; without, it is to nearest.
namespace closeranks {

#pragma GCC visibility push(default)

namespace formats {

/// Unscaled, to uint8 codes in e4m3, e5m2 or hif8. With `saturate`, what is too large, Inf
/// included, becomes the largest finite value. NaN stays NaN.
void encode(const Array& values, Wire format, const Array& codes, bool saturate = false,
            std::optional<std::uint64_t> seed = {});
void decode(const Array& codes, Wire format, const Array& values);

}  // namespace formats

/// Which values share a scale. A row runs along the last dimension, and is cut into blocks of 128
/// or, for `mx`, of 32 with scales that are powers of two. Its last block may be short.
enum class Scaling : std::uint8_t { tensor, row, block, mx };

/// A value is its code times its scale. Both are in row-major order.
struct Quantized {
  void dequantize(const Array& values) const;

  Wire format;
  Scaling scaling;
  DType dtype;  ///< Of the original values.
  std::size_t row_length;
  std::vector<std::uint8_t> codes;
  std::vector<float> scales;
};

/// Finite values stay finite. Inf and NaN stay non-finite; in int8 they make their scale NaN.
Quantized quantize(const Array& values, Wire format, Scaling scaling = Scaling::tensor,
                   std::optional<std::uint64_t> seed = {});

#pragma GCC visibility pop

}  // namespace closeranks
