#include "numerics/quantizer.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "base/dtype.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "numerics/dense_bytes.hpp"
#include "numerics/wire_codec.hpp"

namespace closeranks::internal {
namespace {

constexpr auto kScalings = std::to_array<std::string_view>({"tensor", "row", "block", "mx"});
constexpr float kUnitScale = 1;

/// Blocks that one call of a kernel takes, and their scales.
struct Batch {
  static constexpr std::size_t kMostBlocks = 128;
  /// Few enough that encoding finds them in the cache that their scales were found in.
  static constexpr std::size_t kUsualValues = 4096;

  std::size_t blocks() const { return (count + block_size - 1) / block_size; }
  ScaledBlocks of(DType dtype) const {
    return {dtype, count, block_size, block_size, sizeof(float)};
  }

  void load_scales(const std::byte* all, DType dtype) {
    if (dtype == DType::float32) {
      std::memcpy(scales.data(), all + first_scale * sizeof(float), blocks() * sizeof(float));
      return;
    }
    for (std::size_t block = 0; block < blocks(); ++block) {
      const auto e8m0 = static_cast<std::uint32_t>(all[first_scale + block]);
      // This bit makes 0 stand for 2^-127 and 255 for NaN.
      scales[block] = e8m0 << 23 | (e8m0 == 0 || e8m0 == 255 ? 1 << 22 : 0);
    }
  }

  void store_scales(std::byte* all, DType dtype) const {
    if (dtype == DType::float32) {
      std::memcpy(all + first_scale * sizeof(float), scales.data(), blocks() * sizeof(float));
      return;
    }
    for (std::size_t block = 0; block < blocks(); ++block) {
      all[first_scale + block] = static_cast<std::byte>(scales[block] >> 23);
    }
  }

  std::byte* scale_bytes() { return reinterpret_cast<std::byte*>(scales.data()); }

  std::size_t block_size;
  std::size_t start;
  std::size_t count;
  std::size_t first_scale;
  std::array<std::uint32_t, kMostBlocks> scales;
};

/// Cuts the `count` values from `start` on into blocks, and calls `visit` with each Batch of them.
template <class Visit>
void for_each_batch(std::size_t start, std::size_t count, std::size_t block_size,
                    std::size_t first_scale, const Visit& visit) {
  const std::size_t blocks =
      std::clamp<std::size_t>(Batch::kUsualValues / block_size, 1, Batch::kMostBlocks);
  Batch batch;
  batch.block_size = block_size;
  for (std::size_t done = 0; done < count; done += batch.count, first_scale += blocks) {
    batch.start = start + done;
    batch.count = std::min(blocks * block_size, count - done);
    batch.first_scale = first_scale;
    visit(batch);
  }
}

bool has_blocks(Scaling scaling) { return scaling == Scaling::block || scaling == Scaling::mx; }

std::size_t block_size_of(Scaling scaling, std::size_t row_length) {
  if (!has_blocks(scaling)) return row_length;
  return std::min<std::size_t>(scaling == Scaling::mx ? 32 : 128, row_length);
}

std::size_t scales_per_row(Scaling scaling, std::size_t row_length) {
  if (row_length == 0) return has_blocks(scaling) ? 0 : 1;
  return (row_length - 1) / block_size_of(scaling, row_length) + 1;
}

/// As for_each_batch, for `count` values in rows that have their own scales.
template <class Visit>
void for_each_batch_in_rows(std::size_t count, Scaling scaling, std::size_t row_length,
                            const Visit& visit) {
  const std::size_t block_size = block_size_of(scaling, row_length);
  if (row_length % block_size == 0) return for_each_batch(0, count, block_size, 0, visit);
  for (std::size_t row = 0; row < count / row_length; ++row) {
    for_each_batch(row * row_length, row_length, block_size,
                   row * scales_per_row(scaling, row_length), visit);
  }
}

/// As for_each_batch, for a grid of equal tensors that have one scale each.
template <class Visit>
void for_each_batch_in_grid(const Array& codes, const Array& scales, const Visit& visit) {
  const auto whole = codes.axes();
  const auto grid = scales.axes();
  std::size_t run = 1;  // Consecutive values that share a scale.
  std::size_t inner = whole.size();
  while (inner > 0) {
    --inner;
    run *= whole[inner].extent / grid[inner].extent;
    if (grid[inner].extent > 1) break;
  }
  const std::size_t span = run * grid[inner].extent;
  for (std::size_t outer = 0; outer < codes.count() / span; ++outer) {
    std::size_t first_scale = 0;
    std::size_t scale_stride = grid[inner].extent;
    for (std::size_t dim = inner, rest = outer; dim-- > 0; rest /= whole[dim].extent) {
      const std::size_t index = rest % whole[dim].extent;
      first_scale += index / (whole[dim].extent / grid[dim].extent) * scale_stride;
      scale_stride *= grid[dim].extent;
    }
    for_each_batch(outer * span, span, run, first_scale, visit);
  }
}

bool scales_fit(const Array& codes, const Array& scales, Scaling scaling, std::size_t row_length) {
  if (scaling == Scaling::tensor) {
    return scales.count() == 1 ||
           std::equal(codes.axes().begin(), codes.axes().end(), scales.axes().begin(),
                      scales.axes().end(), [](Array::Axis whole, Array::Axis grid) {
                        return grid.extent > 0 && whole.extent % grid.extent == 0;
                      });
  }
  return row_length > 0 && codes.count() % row_length == 0 &&
         scales.count() == codes.count() / row_length * scales_per_row(scaling, row_length);
}

void check_scales(const Array& codes, const Array& scales, Scaling scaling,
                  std::size_t row_length) {
  if (scales.dtype() != DType::float32 &&
      (scales.dtype() != DType::uint8 || scaling != Scaling::mx)) {
    throw TypeError(concat("scales cannot be ", ItemType::of(scales).text()));
  }
  if (codes.count() > 0 && !scales_fit(codes, scales, scaling, row_length)) {
    throw std::invalid_argument(
        concat(scales.count(), " scales do not fit ", codes.count(), " codes with '",
               kScalings.at(static_cast<std::size_t>(scaling)), "' scaling"));
  }
}

float largest_finite(DType dtype) {
  if (dtype == DType::float16) return 65504;
  return dtype == DType::bfloat16 ? 0x1.fep127F : std::numeric_limits<float>::max();
}

DType own_dtype(Wire format) {
  if (format == Wire::e4m3) return DType::float8_e4m3fn;
  if (format == Wire::e5m2) return DType::float8_e5m2;
  return format == Wire::int8 ? DType::int8 : DType::uint8;
}

}  // namespace

Scaling scaling_named(std::string_view name) {
  const auto* found = std::find(kScalings.begin(), kScalings.end(), name);
  if (found == kScalings.end()) {
    throw std::invalid_argument(
        concat("unknown scaling '", name, "'; choose from ", join(kScalings)));
  }
  return static_cast<Scaling>(found - kScalings.begin());
}

std::size_t row_length_of(const Array& array) {
  return array.flat() || array.axes().empty() ? array.count() : array.axes().back().extent;
}

std::vector<std::int64_t> shape_of_scales(const Array& values, Scaling scaling) {
  std::vector<std::int64_t> shape;
  for (const Array::Axis& axis : values.axes()) {
    shape.push_back(scaling == Scaling::tensor || values.flat() ? 1 : axis.extent);
  }
  if (!shape.empty()) shape.back() = scales_per_row(scaling, row_length_of(values));
  return shape;
}

void Quantizer::encode(const Array& values, const Array& codes, bool saturate,
                       std::optional<std::uint64_t> seed) const {
  check_unscaled(values, codes);
  const auto from = DenseBytes::to_read(values);
  const auto to = DenseBytes::to_write(codes);
  kernels_.encode(
      {values.dtype(), values.count(), values.count()},
      {saturate ? Saturation::all : Saturation::none, seed.has_value(), seed.value_or(0)},
      from.data(), reinterpret_cast<const std::byte*>(&kUnitScale), to.data());
  to.flush();
}

void Quantizer::decode(const Array& codes, const Array& values) const {
  check_unscaled(values, codes);
  dequantize(codes, Array(&kUnitScale, 1), Scaling::tensor, 0, DType::float32, values);
}

float Quantizer::quantize(const Array& values, const QuantizeOptions& options, const Array& codes,
                          const Array& scales) const {
  check(values, codes);
  const std::size_t row_length =
      options.scaling == Scaling::tensor ? values.count() : row_length_of(values);
  check_scales(codes, scales, options.scaling, row_length);
  const ScaleRule rule{options.target.value_or(kernels_.target), options.scaling == Scaling::mx,
                       options.assumed_amax};
  if (!(rule.target >= 1 && rule.target <= kernels_.largest)) {
    throw std::invalid_argument(concat("target is ", rule.target, ", but for ", name_of(format_),
                                       " it must be from 1 to ", kernels_.largest));
  }
  const auto from = DenseBytes::to_read(values);
  const auto to = DenseBytes::to_write(codes);
  const auto all_scales = DenseBytes::to_write(scales);
  std::uint32_t amax = 0;  // As bits, which put NaN above Inf.
  const auto quantize_batch = [&](Batch& batch) {
    const ScaledBlocks blocks = batch.of(values.dtype());
    const std::byte* given = from.data() + batch.start * values.item_size();
    const float largest = kernels_.find_scales(blocks, rule, given, batch.scale_bytes());
    amax = std::max(amax, std::bit_cast<std::uint32_t>(largest));
    // Only an assumed amax lets a value exceed the format.
    const CodeRounding rounding{rule.assumed_amax != 0 ? Saturation::finite : Saturation::none,
                                options.seed.has_value(), options.seed.value_or(0), batch.start};
    kernels_.encode(blocks, rounding, given, batch.scale_bytes(), to.data() + batch.start);
    batch.store_scales(all_scales.data(), scales.dtype());
  };
  if (values.count() > 0) {
    for_each_batch_in_rows(values.count(), options.scaling, row_length, quantize_batch);
  } else if (scales.dtype() == DType::float32) {
    for (std::size_t index = 0; index < scales.count(); ++index) {
      std::memcpy(all_scales.data() + index * sizeof(float), &kUnitScale, sizeof(float));
    }
  }
  to.flush();
  all_scales.flush();
  return std::bit_cast<float>(amax);
}

void Quantizer::dequantize(const Array& codes, const Array& scales, Scaling scaling,
                           std::size_t row_length, DType original, const Array& values) const {
  check(values, codes);
  check_scales(codes, scales, scaling, row_length);
  if (codes.count() == 0) return;
  const auto from = DenseBytes::to_read(codes);
  const auto all_scales = DenseBytes::to_read(scales);
  const auto to = DenseBytes::to_write(values);
  const auto dequantize_batch = [&](Batch& batch) {
    batch.load_scales(all_scales.data(), scales.dtype());
    kernels_.decode(batch.of(values.dtype()), largest_finite(original), from.data() + batch.start,
                    batch.scale_bytes(), to.data() + batch.start * values.item_size());
  };
  if (scaling != Scaling::tensor) {
    for_each_batch_in_rows(codes.count(), scaling, row_length, dequantize_batch);
  } else if (scales.count() == 1) {
    for_each_batch(0, codes.count(), codes.count(), 0, dequantize_batch);
  } else {
    for_each_batch_in_grid(codes, scales, dequantize_batch);
  }
  to.flush();
}

void Quantizer::check(const Array& values, const Array& codes) const {
  if (!WireCodec::takes(values.dtype())) {
    throw TypeError(
        concat("values must be float32, bfloat16 or float16, not ", ItemType::of(values).text()));
  }
  if (codes.dtype() != DType::uint8 && codes.dtype() != own_dtype(format_)) {
    throw TypeError(concat(name_of(format_), " codes cannot be ", ItemType::of(codes).text(),
                           "; view them as uint8"));
  }
  if (values.count() != codes.count()) {
    throw std::invalid_argument(
        concat("there are ", values.count(), " values but ", codes.count(), " codes"));
  }
}

void Quantizer::check_unscaled(const Array& values, const Array& codes) const {
  if (format_ == Wire::int8) throw std::invalid_argument("int8 needs a scale; use quantize");
  check(values, codes);
}

}  // namespace closeranks::internal
