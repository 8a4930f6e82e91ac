// Results must have the same bits on every CPU. The other tests compare the instruction sets of one
// machine; these digests, recorded on x86-64, carry the comparison across architectures.

#include <gtest/gtest.h>

#include <cmath>

#include "base/hash.hpp"
#include "numerics/quantizer.hpp"
#include "numerics/reduce.hpp"
#include "numerics/weighted_sum.hpp"
#include "numerics/wire_codec.hpp"
#include "numerics_inputs.hpp"

namespace closeranks::internal {
namespace {

using namespace inputs;

constexpr DType kValueTypes[] = {DType::float32, DType::bfloat16, DType::float16};
constexpr Values kAllValues[] = {Values::ordinary, Values::extreme, Values::any_bits};
constexpr Wire kFormats[] = {Wire::e4m3, Wire::e5m2, Wire::hif8, Wire::int8};
constexpr std::size_t kCount = 301;

class Fingerprint {
 public:
  /// All NaNs count as equal.
  void add(DType dtype, std::span<const std::byte> numbers) {
    const std::size_t step = oracle::part_size(dtype);
    for (std::size_t at = 0; at < numbers.size(); at += step) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, &numbers[at], step);
      const bool nan =
          oracle::is_float(dtype) && std::isnan(oracle::read_float(dtype, &numbers[at]));
      state_ = mix(state_, nan ? ~std::uint64_t{0} : bits);
    }
  }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

template <class Compute>
void expect_on_each_isa(std::uint64_t recorded, Compute&& compute) {
  for (const Isa isa : supported_isas()) {
    Fingerprint results;
    for (const Values values : kAllValues) compute(isa, values, results);
    EXPECT_EQ(results.value(), recorded) << name_of(isa);
  }
}

std::vector<const std::byte*> pointers_to(const std::vector<Bytes>& sources) {
  std::vector<const std::byte*> pointers;
  pointers.reserve(sources.size());
  for (const Bytes& source : sources) pointers.push_back(source.data());
  return pointers;
}

TEST(SameBits, Reductions) {
  expect_on_each_isa(13287282568297040530U, [](Isa isa, Values values, Fingerprint& results) {
    for_each_reduction([&](DType dtype, Op op) {
      for (const int ranks : {3, 9}) {
        const Problem problem = make_problem(dtype, op, ranks, 70, values);
        Bytes output(problem.sources[0].size());
        find_reduce_kernel(isa, dtype, op)({pointers_to(problem.sources).data(), ranks, 70,
                                            output.data(), nullptr, problem.factors.data()});
        results.add(dtype, output);
      }
    });
  });
}

TEST(SameBits, WeightedSums) {
  expect_on_each_isa(10765286852412917362U, [](Isa isa, Values values, Fingerprint& results) {
    for (const DType dtype : kValueTypes) {
      const Problem problem = make_problem(dtype, Op::sum, 5, kCount, values);
      const std::vector<float> weights(problem.factors.begin(), problem.factors.end());
      Bytes output(problem.sources[0].size());
      find_weighted_sum(isa, dtype)(
          {pointers_to(problem.sources).data(), weights.data(), 5, kCount, output.data()});
      results.add(dtype, output);

      Bytes expected(output.size());
      for (std::size_t at = 0; at < expected.size(); at += item_size(dtype)) {
        float sum = 0;
        for (std::size_t row = 0; row < weights.size(); ++row) {
          sum += weights[row] *
                 static_cast<float>(oracle::read_float(dtype, &problem.sources[row][at]));
        }
        oracle::write_float(dtype, &expected[at], sum);
      }
      EXPECT_EQ(oracle::first_difference(dtype, output, expected), std::nullopt) << name_of(isa);
    }
  });
}

TEST(SameBits, WireFormats) {
  expect_on_each_isa(3927905368131885037U, [](Isa isa, Values values, Fingerprint& results) {
    for (const DType dtype : kValueTypes) {
      for (const Wire format : kFormats) {
        const WireCodec codec(isa, format);
        Bytes numbers = make_problem(dtype, Op::sum, 1, kCount, values).sources[0];
        Bytes packed(WireCodec::bytes(kCount));
        std::vector<float> sums(kCount, 0.3F);
        codec.encode(dtype, numbers.data(), kCount, packed.data());
        codec.decode(packed.data(), kCount, dtype, numbers.data());
        codec.decode_add(packed.data(), kCount, sums.data());
        results.add(DType::uint8, packed);
        results.add(dtype, numbers);
        results.add(DType::float32, std::as_bytes(std::span(sums)));
      }
    }
  });
}

void add_quantized(const Quantizer& quantizer, const Array& values, const QuantizeOptions& options,
                   Fingerprint& results) {
  std::vector<std::uint8_t> codes(kCount);
  std::vector<float> scales(shape_of_scales(values, options.scaling).back());
  std::vector<float> restored(kCount);
  quantizer.quantize(values, options, codes, scales);
  quantizer.dequantize(codes, scales, options.scaling, {1, kCount}, values.dtype(), restored);
  results.add(DType::uint8, std::as_bytes(std::span(codes)));
  results.add(DType::float32, std::as_bytes(std::span(scales)));
  results.add(DType::float32, std::as_bytes(std::span(restored)));
}

TEST(SameBits, Quantization) {
  expect_on_each_isa(5607693294745334993U, [](Isa isa, Values values, Fingerprint& results) {
    for (const DType dtype : kValueTypes) {
      const Bytes numbers = make_problem(dtype, Op::sum, 1, kCount, values).sources[0];
      const Array array(numbers.data(), kCount, dtype);
      for (const Wire format : kFormats) {
        for (const Scaling scaling : {Scaling::tensor, Scaling::block, Scaling::mx}) {
          add_quantized({isa, format}, array, {.scaling = scaling}, results);
          add_quantized({isa, format}, array, {.scaling = scaling, .seed = 7}, results);
        }
      }
    }
  });
}

}  // namespace
}  // namespace closeranks::internal
