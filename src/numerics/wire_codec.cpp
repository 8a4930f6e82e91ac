#include "numerics/wire_codec.hpp"

#include <algorithm>
#include <limits>

#include "base/dtype.hpp"

namespace closeranks::internal {
namespace {

// A sum that exceeds a narrower dtype must still overflow, so only fp32's own range is kept.
constexpr float kWireCeiling = std::numeric_limits<float>::max();

ScaledBlocks wire_blocks(DType dtype, std::size_t count) {
  constexpr std::size_t kStride = WireCodec::bytes(WireCodec::kBlock);
  return {dtype, count, WireCodec::kBlock, kStride, kStride};
}

}  // namespace

void WireCodec::encode(DType dtype, const std::byte* values, std::size_t count,
                       std::byte* packed) const {
  // Few enough values that the second pass finds them in the L1 cache.
  constexpr std::size_t kBatch = 16 * kBlock;
  const std::size_t item = item_size(dtype);
  for (std::size_t start = 0; start < count; start += kBatch) {
    const ScaledBlocks blocks = wire_blocks(dtype, std::min(kBatch, count - start));
    const std::byte* from = values + start * item;
    std::byte* to = packed + bytes(start);
    kernels_.find_scales(blocks, {.target = kernels_.target}, from, to);
    kernels_.encode(blocks, {}, from, to, to + sizeof(float));
  }
}

void WireCodec::decode(const std::byte* packed, std::size_t count, DType dtype,
                       std::byte* values) const {
  if (count == 0) return;
  kernels_.decode(wire_blocks(dtype, count), kWireCeiling, packed + sizeof(float), packed, values);
}

void WireCodec::decode_add(const std::byte* packed, std::size_t count, float* sums) const {
  if (count == 0) return;
  kernels_.decode_add(wire_blocks(DType::float32, count), kWireCeiling, packed + sizeof(float),
                      packed, reinterpret_cast<std::byte*>(sums));
}

}  // namespace closeranks::internal
