#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "closeranks/array.hpp"
#include "closeranks/formats.hpp"
#include "numerics/block_grid.hpp"
#include "numerics/codec_kernels.hpp"

namespace closeranks::internal {

/// Throws std::invalid_argument for a name that is not listed.
Scaling scaling_named(std::string_view name);
ScaleRounding scale_rounding_named(std::string_view name);

/// The extent of the last dimension but one, or 1.
std::size_t column_length_of(const Array& array);

/// The extent of the last dimension. Flat and 0-d arrays are one row.
std::size_t row_length_of(const Array& array);

/// The shape of `values`, with each extent replaced by the number of scales along it.
std::vector<std::int64_t> shape_of_scales(const Array& values, Scaling scaling,
                                          std::optional<Extents> block = {});

struct QuantizeOptions {
  Scaling scaling = Scaling::tensor;
  std::optional<float> target;  ///< What each amax is scaled to, if not the format's usual.
  float assumed_amax = 0;       ///< If not zero, stands in for the real one.
  std::optional<std::uint64_t> seed;
  std::optional<Extents> block;  ///< If not the usual one of "block" or "mx".
  std::optional<ScaleRounding> rounding;
};

/// Converts whole arrays of any strides to and from one 8-bit format. Scales are float32, or
/// uint8 in E8M0. A bad argument throws TypeError or std::invalid_argument.
class Quantizer {
 public:
  Quantizer(Isa isa, Wire format) : format_(format), kernels_(find_codec_kernels(isa, format)) {}

  void encode(const Array& values, const Array& codes, bool saturate,
              std::optional<std::uint64_t> seed) const;
  void decode(const Array& codes, const Array& values) const;

  /// Returns the largest magnitude, which is Inf or NaN if any value is.
  float quantize(const Array& values, const QuantizeOptions& options, const Array& codes,
                 const Array& scales) const;

  /// `codes` and `scales` may each be several results of `quantize`, of one shape, joined along
  /// any dimensions; `matrix` has the last two extents of one. No finite result exceeds the range
  /// of `original`.
  void dequantize(const Array& codes, const Array& scales, Scaling scaling, Extents matrix,
                  DType original, const Array& values, std::optional<Extents> block = {}) const;

 private:
  void check(const Array& values, const Array& codes) const;
  float scale_tall_blocks(const Array& values, const std::byte* dense, const BlockGrid& grid,
                          const ScaleRule& rule, DType scale_dtype, std::byte* scales) const;
  void check_unscaled(const Array& values, const Array& codes) const;

  Wire format_;
  CodecKernels kernels_;
};

}  // namespace closeranks::internal
