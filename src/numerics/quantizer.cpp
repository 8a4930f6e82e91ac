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
constexpr auto kScaleRoundings = std::to_array<std::string_view>({"none", "up", "ocp"});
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

Extents block_of(Scaling scaling, std::optional<Extents> given) {
  if (!given) return {1, has_blocks(scaling) ? (scaling == Scaling::mx ? 32U : 128U) : SIZE_MAX};
  if (!has_blocks(scaling)) throw std::invalid_argument("only 'block' and 'mx' take a block");
  if (given->rows == 0 || given->columns == 0) throw std::invalid_argument("the block is empty");
  return *given;
}

/// As for_each_batch, for `count` values in the runs of a grid.
template <class Visit>
void for_each_batch_in_runs(std::size_t count, const BlockGrid& grid, const Visit& visit) {
  const auto [height, width] = grid.block();
  const std::size_t length = grid.run_length();
  if (height == 1 && length % width == 0) return for_each_batch(0, count, width, 0, visit);
  for (std::size_t run = 0; run < count / length; ++run) {
    for_each_batch(run * length, length, width, grid.first_scale_of(run), visit);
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

bool scales_fit(const Array& codes, const Array& scales, Scaling scaling, const BlockGrid& blocks) {
  if (scaling == Scaling::tensor) {
    return scales.count() == 1 ||
           std::equal(codes.axes().begin(), codes.axes().end(), scales.axes().begin(),
                      scales.axes().end(), [](Array::Axis whole, Array::Axis grid) {
                        return grid.extent > 0 && whole.extent % grid.extent == 0;
                      });
  }
  return blocks.fits(codes.count(), scales.count());
}

void check_scales(const Array& codes, const Array& scales, Scaling scaling,
                  const BlockGrid& blocks) {
  if (scales.dtype() != DType::float32 &&
      (scales.dtype() != DType::uint8 || scaling != Scaling::mx)) {
    throw TypeError(concat("scales cannot be ", ItemType::of(scales).text()));
  }
  if (codes.count() > 0 && !scales_fit(codes, scales, scaling, blocks)) {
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

template <class Choice>
Choice choice_named(const char* what, std::string_view name, const auto& names) {
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    throw std::invalid_argument(
        concat("unknown ", what, " '", name, "'; choose from ", join(names)));
  }
  return static_cast<Choice>(found - names.begin());
}

}  // namespace

Scaling scaling_named(std::string_view name) {
  return choice_named<Scaling>("scaling", name, kScalings);
}

ScaleRounding scale_rounding_named(std::string_view name) {
  return choice_named<ScaleRounding>("scale_rounding", name, kScaleRoundings);
}

std::size_t column_length_of(const Array& array) {
  const auto axes = array.axes();
  return array.flat() || axes.size() < 2 ? 1 : axes[axes.size() - 2].extent;
}

std::size_t row_length_of(const Array& array) {
  return array.flat() || array.axes().empty() ? array.count() : array.axes().back().extent;
}

std::vector<std::int64_t> shape_of_scales(const Array& values, Scaling scaling,
                                          std::optional<Extents> block) {
  std::vector<std::int64_t> shape;
  for (const Array::Axis& axis : values.axes()) {
    shape.push_back(scaling == Scaling::tensor || values.flat() ? 1 : axis.extent);
  }
  const auto [height, width] = block_of(scaling, block);
  if (shape.empty()) return shape;
  shape.back() = has_blocks(scaling) ? (row_length_of(values) + width - 1) / width : 1;
  if (shape.size() > 1) shape.end()[-2] = (shape.end()[-2] + height - 1) / height;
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
  dequantize(codes, Array(&kUnitScale, 1), Scaling::tensor, {}, DType::float32, values);
}

float Quantizer::quantize(const Array& values, const QuantizeOptions& options, const Array& codes,
                          const Array& scales) const {
  check(values, codes);
  const std::size_t row_length =
      options.scaling == Scaling::tensor ? values.count() : row_length_of(values);
  const BlockGrid grid({column_length_of(values), row_length},
                       block_of(options.scaling, options.block));
  check_scales(codes, scales, options.scaling, grid);
  const bool e8m0 = options.scaling == Scaling::mx;
  const ScaleRule rule{options.target.value_or(kernels_.target),
                       options.rounding.value_or(e8m0 ? ScaleRounding::up : ScaleRounding::none),
                       options.assumed_amax, e8m0};
  if (e8m0 && rule.rounding == ScaleRounding::none)
    throw std::invalid_argument("'mx' keeps powers of two, so scale_rounding must be up or ocp");
  if (!(rule.target >= 1 && rule.target <= kernels_.largest)) {
    throw std::invalid_argument(concat("target is ", rule.target, ", but for ", name_of(format_),
                                       " it must be from 1 to ", kernels_.largest));
  }
  const auto from = DenseBytes::to_read(values);
  const auto to = DenseBytes::to_write(codes);
  const auto all_scales = DenseBytes::to_write(scales);
  // As bits, which put NaN above Inf.
  std::uint32_t amax = 0;
  const bool tall = values.count() > 0 && grid.block().rows > 1;
  if (tall) {
    amax = std::bit_cast<std::uint32_t>(
        scale_tall_blocks(values, from.data(), grid, rule, scales.dtype(), all_scales.data()));
  }
  const bool may_clip = rule.assumed_amax != 0 || rule.rounding == ScaleRounding::ocp;
  const auto quantize_batch = [&](Batch& batch) {
    const ScaledBlocks blocks = batch.of(values.dtype());
    const std::byte* given = from.data() + batch.start * values.item_size();
    if (tall) {
      batch.load_scales(all_scales.data(), scales.dtype());
    } else {
      const float largest = kernels_.find_scales(blocks, rule, given, batch.scale_bytes());
      amax = std::max(amax, std::bit_cast<std::uint32_t>(largest));
      batch.store_scales(all_scales.data(), scales.dtype());
    }
    const CodeRounding rounding{may_clip ? Saturation::finite : Saturation::none,
                                options.seed.has_value(), options.seed.value_or(0), batch.start};
    kernels_.encode(blocks, rounding, given, batch.scale_bytes(), to.data() + batch.start);
  };
  if (values.count() > 0) {
    for_each_batch_in_runs(values.count(), grid, quantize_batch);
  } else if (scales.dtype() == DType::float32) {
    for (std::size_t index = 0; index < scales.count(); ++index) {
      std::memcpy(all_scales.data() + index * sizeof(float), &kUnitScale, sizeof(float));
    }
  }
  to.flush();
  all_scales.flush();
  return std::bit_cast<float>(amax);
}

/// The kernel takes a block in one piece, so each is gathered first. Returns the largest magnitude.
float Quantizer::scale_tall_blocks(const Array& values, const std::byte* dense,
                                   const BlockGrid& grid, const ScaleRule& rule, DType scale_dtype,
                                   std::byte* scales) const {
  const std::size_t item = values.item_size();
  const std::size_t length = grid.run_length();
  std::vector<std::byte> gathered(grid.block().rows * grid.block().columns * item);
  std::uint32_t amax = 0;
  Batch batch{};
  for (std::size_t top = 0; top < values.count() / length; top += grid.height_at(top)) {
    for (std::size_t left = 0; left < length; left += grid.block().columns, ++batch.first_scale) {
      const std::size_t width = std::min(grid.block().columns, length - left);
      for (std::size_t row = 0; row < grid.height_at(top); ++row) {
        std::memcpy(&gathered[row * width * item], dense + ((top + row) * length + left) * item,
                    width * item);
      }
      batch.block_size = batch.count = grid.height_at(top) * width;
      const float largest = kernels_.find_scales(batch.of(values.dtype()), rule, gathered.data(),
                                                 batch.scale_bytes());
      amax = std::max(amax, std::bit_cast<std::uint32_t>(largest));
      batch.store_scales(scales, scale_dtype);
    }
  }
  return std::bit_cast<float>(amax);
}

void Quantizer::dequantize(const Array& codes, const Array& scales, Scaling scaling, Extents matrix,
                           DType original, const Array& values,
                           std::optional<Extents> block) const {
  check(values, codes);
  const BlockGrid grid(matrix, block_of(scaling, block),
                       row_length_of(codes) / std::max<std::size_t>(matrix.columns, 1));
  check_scales(codes, scales, scaling, grid);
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
    for_each_batch_in_runs(codes.count(), grid, dequantize_batch);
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
