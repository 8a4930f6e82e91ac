// The codes themselves are checked against ml_dtypes and en_dtypes by the Python tests.

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "closeranks/errors.hpp"
#include "closeranks/formats.hpp"
#include "float_modes.hpp"
#include "numerics/reduce.hpp"
#include "numerics/wire_codec.hpp"
#include "numerics_inputs.hpp"

namespace closeranks::internal {
namespace {

using namespace inputs;

constexpr DType kValueTypes[] = {DType::float32, DType::bfloat16, DType::float16};
constexpr std::size_t kBlock = WireCodec::kBlock;

Bytes pack(const WireCodec& codec, DType dtype, std::span<const std::byte> values) {
  const std::size_t count = values.size() / item_size(dtype);
  Buffer from(values, 1, 0);
  Buffer to(Bytes(WireCodec::bytes(count)), 67, 64);
  codec.encode(dtype, from.data(), count, to.data());
  EXPECT_TRUE(to.guards_are_intact());
  return {to.contents().begin(), to.contents().end()};
}

Bytes unpack(const WireCodec& codec, DType dtype, std::span<const std::byte> packed,
             std::size_t count) {
  Buffer from(packed, 3, 0);
  Buffer to(Bytes(count * item_size(dtype)), 65, 64);
  codec.decode(from.data(), count, dtype, to.data());
  EXPECT_TRUE(to.guards_are_intact());
  return {to.contents().begin(), to.contents().end()};
}

Bytes sample(DType dtype, std::size_t count, Values values) {
  return make_problem(dtype, Op::sum, 1, count, values).sources[0];
}

class WireCodecs : public testing::TestWithParam<Wire> {
 protected:
  /// Half the spacing next to the largest code, as a share of that code.
  static double worst_error() {
    if (GetParam() == Wire::int8) return 0.5 / 127;
    return GetParam() == Wire::e5m2 ? 0.5 / 7 : 0.5 / 14;
  }

  static void expect_faithful(DType dtype, const Bytes& given) {
    const WireCodec codec(choose_isa({}), GetParam());
    const std::size_t item = item_size(dtype);
    const std::size_t count = given.size() / item;
    const Bytes packed = pack(codec, dtype, given);
    const Bytes narrow = unpack(codec, dtype, packed, count);
    const Bytes wide = unpack(codec, DType::float32, packed, count);
    for (std::size_t start = 0; start < count; start += kBlock) {
      const std::size_t end = std::min(count, start + kBlock);
      double amax = 0;
      bool poisoned = false;
      for (std::size_t at = start; at < end; ++at) {
        const double value = oracle::read_float(dtype, &given[at * item]);
        if (std::isfinite(value)) amax = std::max(amax, std::abs(value));
        poisoned |= !std::isfinite(value) && GetParam() == Wire::int8;
      }
      const double allowed = 1.001 * worst_error() * amax + (amax > 0 ? 0x1p-149 : 0);
      for (std::size_t at = start; at < end; ++at) {
        const double value = oracle::read_float(dtype, &given[at * item]);
        const bool finite = std::isfinite(value) && !poisoned;
        ASSERT_EQ(std::isfinite(oracle::read_float(dtype, &narrow[at * item])), finite) << at;
        if (!finite) continue;
        // A subnormal scale is coarse, so the largest value may miss the largest code.
        ASSERT_NEAR(oracle::read<float>(&wide[at * 4]), value, allowed * (amax < 0x1p-120 ? 2 : 1));
      }
    }
  }
};

TEST_P(WireCodecs, KeepValuesCloseAndFinitenessAsItWas) {
  for (const DType dtype : kValueTypes) {
    expect_faithful(dtype, Bytes(300 * item_size(dtype)));
    for (const Values values : {Values::ordinary, Values::extreme, Values::any_bits}) {
      for (const std::size_t count : {1, 2, 3, 5, 33, 128, 129, 2500}) {
        expect_faithful(dtype, sample(dtype, count, values));
      }
    }
  }
}

TEST_P(WireCodecs, TakeAMaximumOfAnySize) {
  Bytes values(2 * sizeof(float));
  for (int exponent = -149; exponent <= 127; ++exponent) {
    for (const float mantissa : {1.0F, 1.49F, std::nextafter(2.0F, 1.0F)}) {
      oracle::write(&values[0], std::ldexp(mantissa, exponent));
      oracle::write(&values[4], std::ldexp(mantissa / -3, exponent));
      expect_faithful(DType::float32, values);
    }
  }
}

TEST_P(WireCodecs, GiveTheSameBitsOnEachInstructionSetAndInEachFloatMode) {
  const WireCodec reference(Isa::portable, GetParam());
  for (const DType dtype : kValueTypes) {
    for (const Values values : {Values::ordinary, Values::extreme, Values::any_bits}) {
      for (const std::size_t count : {0, 3, 16, 47, 128, 401}) {
        const Bytes given = sample(dtype, count, values);
        const Bytes packed = pack(reference, dtype, given);
        const Bytes unpacked = unpack(reference, dtype, packed, count);
        for (const Isa isa : supported_isas()) {
          const WireCodec codec(isa, GetParam());
          for (const std::uint64_t mode : kHostileModes) {
            const std::uint64_t usual = float_mode();
            set_float_mode(mode);
            const std::uint64_t before = float_mode();
            const bool same = pack(codec, dtype, given) == packed &&
                              unpack(codec, dtype, packed, count) == unpacked;
            const std::uint64_t after = float_mode();
            set_float_mode(usual);
            ASSERT_TRUE(same) << name_of(isa) << ", " << name_of(dtype) << " x " << count;
            ASSERT_EQ(after, before);
          }
        }
      }
    }
  }
}

TEST_P(WireCodecs, AddAnyRunOfBlocksAsTheyDecodeIt) {
  constexpr std::size_t kCount = 3 * kBlock + 21;
  for (const Isa isa : supported_isas()) {
    const WireCodec codec(isa, GetParam());
    const Bytes packed =
        pack(codec, DType::float32, sample(DType::float32, kCount, Values::ordinary));
    const Bytes whole = unpack(codec, DType::float32, packed, kCount);
    std::vector<float> sums(kCount + 1, 0.3F);
    codec.decode_add(&packed[WireCodec::bytes(kBlock)], kCount - kBlock, &sums[kBlock]);
    for (std::size_t at = 0; at <= kCount; ++at) {
      const bool added = at >= kBlock && at < kCount;
      ASSERT_EQ(sums[at], added ? 0.3F + oracle::read<float>(&whole[at * 4]) : 0.3F) << at;
    }
  }
}

TEST_P(WireCodecs, StayAccurateThroughASumOfGaussians) {
  constexpr std::size_t kCount = 30000;
  const WireCodec codec(choose_isa({}), GetParam());
  std::mt19937 random(1);
  std::normal_distribution<float> gaussian;
  std::vector<float> input(kCount);
  std::vector<float> sums(kCount);
  std::vector<double> exact(kCount);
  for (int rank = 0; rank < 4; ++rank) {
    for (std::size_t at = 0; at < kCount; ++at) exact[at] += input[at] = gaussian(random);
    const Bytes packed = pack(codec, DType::float32, std::as_bytes(std::span(input)));
    codec.decode_add(packed.data(), kCount, sums.data());
  }
  const Bytes packed = pack(codec, DType::float32, std::as_bytes(std::span(sums)));
  const Bytes result = unpack(codec, DType::float32, packed, kCount);
  double error = 0;
  double signal = 0;
  for (std::size_t at = 0; at < kCount; ++at) {
    error += std::pow(oracle::read<float>(&result[at * 4]) - exact[at], 2);
    signal += std::pow(exact[at], 2);
  }
  const double float_limit = GetParam() == Wire::e5m2 ? 0.075 : 0.038;
  EXPECT_LE(std::sqrt(error / signal), GetParam() == Wire::int8 ? 0.01 : float_limit);
}

INSTANTIATE_TEST_SUITE_P(Each, WireCodecs,
                         testing::Values(Wire::e4m3, Wire::e5m2, Wire::hif8, Wire::int8),
                         [](const auto& info) { return std::string(name_of(info.param)); });

TEST(Formats, EncodeAndDecodeThroughStrides) {
  const std::vector<float> values{1.0625F, -18, 40960};
  std::vector<std::uint8_t> codes(6);
  const Array::Axis every_other[] = {{3, 2}};
  const Array strided(codes.data(), DType::uint8, every_other);
  formats::encode(values, Wire::hif8, strided, true);
  EXPECT_EQ(codes, (std::vector<std::uint8_t>{0x09, 0, 0xc1, 0, 0x6e, 0}));
  std::vector<float> decoded(3);
  formats::decode(strided, Wire::hif8, decoded);
  EXPECT_EQ(decoded, (std::vector<float>{1.125F, -20, 32768}));

  EXPECT_THROW(formats::encode(values, Wire::hif8, codes), std::invalid_argument);
  EXPECT_THROW(formats::encode(values, Wire::none, strided), std::invalid_argument);
  EXPECT_THROW(formats::decode(strided, Wire::hif8, values), std::invalid_argument);
  EXPECT_THROW(formats::encode(values, Wire::hif8, decoded), TypeError);
}

TEST(Formats, QuantizeRows) {
  const std::vector<float> values{127, -3, 254, 8};
  const Array::Axis two_by_two[] = {{2, 8}, {2, 4}};
  for (const Scaling scaling : {Scaling::row, Scaling::block, Scaling::mx}) {
    const Quantized quantized =
        quantize(Array(values.data(), DType::float32, two_by_two), Wire::int8, scaling);
    EXPECT_EQ(quantized.codes, (std::vector<std::uint8_t>{127, 253, 127, 4}));
    EXPECT_EQ(quantized.scales, (std::vector<float>{1, 2}));
    std::vector<float> restored(4);
    quantized.dequantize(restored);
    EXPECT_EQ(restored, values);
  }
}

}  // namespace
}  // namespace closeranks::internal
