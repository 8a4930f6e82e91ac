#include <functional>
#include <numeric>

#include "closeranks/formats.hpp"
#include "numerics/quantizer.hpp"
#include "numerics/reduce.hpp"

namespace closeranks {
namespace {

internal::Quantizer quantizer_for(Wire format) {
  return {internal::choose_isa(internal::read_settings().isa), format};
}

}  // namespace

void formats::encode(const Array& values, Wire format, const Array& codes, bool saturate,
                     std::optional<std::uint64_t> seed) {
  quantizer_for(format).encode(values, codes, saturate, seed);
}

void formats::decode(const Array& codes, Wire format, const Array& values) {
  quantizer_for(format).decode(codes, values);
}

Quantized quantize(const Array& values, Wire format, Scaling scaling,
                   std::optional<std::uint64_t> seed) {
  const auto shape = internal::shape_of_scales(values, scaling);
  Quantized result{format, scaling, values.dtype(), internal::row_length_of(values)};
  result.codes.resize(values.count());
  result.scales.resize(
      std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
  quantizer_for(format).quantize(values, {.scaling = scaling, .seed = seed}, result.codes,
                                 result.scales);
  return result;
}

void Quantized::dequantize(const Array& values) const {
  quantizer_for(format).dequantize(codes, scales, scaling, {1, row_length}, dtype, values);
}

}  // namespace closeranks
