#include <gtest/gtest.h>

#include <bit>
#include <functional>
#include <random>
#include <stdexcept>
#include <string>

#include "float_modes.hpp"
#include "numerics/reduce.hpp"
#include "numerics_inputs.hpp"
#include "numerics_oracle.hpp"

namespace closeranks::internal {
namespace {

using namespace inputs;
using oracle::Bytes;
using oracle::Problem;
using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

constexpr int kSeparate = -1;
constexpr int kAbsent = -2;

struct Call {
  int output = kSeparate;            ///< Or the index of a source.
  int copy = kSeparate;              ///< Or the index of a source, or kAbsent.
  std::optional<std::size_t> count;  ///< If not all elements.
  std::function<void(ReduceKernel, const ReduceArgs&)> invoke =
      [](ReduceKernel kernel, const ReduceArgs& args) { kernel(args); };
};

/// Empty if nothing is wrong.
std::string find_fault(Isa isa, const Problem& problem, const Bytes& expected, const Call& call) {
  const std::size_t count = call.count.value_or(expected.size() / item_size(problem.dtype));
  const std::size_t bytes = count * item_size(problem.dtype);
  const int source_count = problem.source_count();

  std::vector<Buffer> buffers;
  std::vector<const std::byte*> sources;
  buffers.reserve(source_count + 2);
  sources.reserve(source_count);
  for (int i = 0; i < source_count; ++i) {
    const std::span contents(problem.sources[i].data(), bytes);
    sources.push_back(buffers.emplace_back(contents, 1 + (count + 3 * i) % 16, 0).data());
  }
  const auto destination = [&](int choice, std::size_t before) -> Buffer* {
    if (choice == kAbsent) return nullptr;
    if (choice != kSeparate) return &buffers[choice];
    return &buffers.emplace_back(Bytes(bytes, std::byte{0x5a}), before, 64);
  };
  Buffer* output = destination(call.output, 64 + count % 8);
  Buffer* copy = destination(call.copy, 67);

  call.invoke(find_reduce_kernel(isa, problem.dtype, problem.op),
              {sources.data(), source_count, count, output->data(),
               copy != nullptr ? copy->data() : nullptr,
               problem.op == Op::premul_sum ? problem.factors.data() : nullptr});

  if (const auto at = oracle::first_difference(problem.dtype, output->contents(), expected)) {
    return "wrong result at byte " + std::to_string(*at) + " of " + std::to_string(bytes);
  }
  const auto starts_with = [&](const std::byte* data, Buffer& buffer) {
    return bytes == 0 || std::memcmp(data, buffer.data(), bytes) == 0;
  };
  if (copy != nullptr && !starts_with(output->data(), *copy)) return "the copy differs";
  for (int i = 0; i < source_count; ++i) {
    if (i == call.output || i == call.copy) continue;
    if (!starts_with(problem.sources[i].data(), buffers[i])) return "a source changed";
  }
  for (const Buffer& buffer : buffers) {
    if (!buffer.guards_are_intact()) return "wrote out of bounds";
  }
  return {};
}

AssertionResult matches_oracle(const Problem& problem, const std::vector<Call>& calls = {{}}) {
  const Bytes expected = oracle::reduce(problem);
  for (const Isa isa : supported_isas()) {
    for (const Call& call : calls) {
      const std::string fault = find_fault(isa, problem, expected, call);
      if (fault.empty()) continue;
      return AssertionFailure() << name_of(isa) << ' ' << name_of(problem.op) << " of "
                                << problem.source_count() << ' ' << name_of(problem.dtype)
                                << " sources: " << fault;
    }
  }
  return AssertionSuccess();
}

TEST(Numerics, HasKernelsExactlyForTheDefinedReductions) {
  for (const Isa isa : supported_isas()) {
    for (int index = 0; index <= static_cast<int>(DType::opaque); ++index) {
      for (const Op op : kOps) {
        const auto dtype = static_cast<DType>(index);
        EXPECT_EQ(find_reduce_kernel(isa, dtype, op) != nullptr, oracle::is_defined(dtype, op))
            << name_of(dtype) << ' ' << name_of(op);
      }
    }
  }
}

TEST(Numerics, ChoosesTheFastestInstructionSetUnlessForced) {
  const std::vector<Isa> isas = supported_isas();
  EXPECT_EQ(isas.back(), Isa::portable);
  EXPECT_EQ(choose_isa(std::nullopt), isas.front());
  for (const Isa isa : isas) EXPECT_EQ(choose_isa(isa), isa);
}

TEST(Numerics, RefusesAnUnsupportedInstructionSet) {
  const Isa foreign = choose_isa(std::nullopt) == Isa::neon ? Isa::avx2 : Isa::neon;
  EXPECT_EQ(find_reduce_kernel(foreign, DType::float32, Op::sum), nullptr);
  try {
    choose_isa(foreign);
    ADD_FAILURE() << "accepted " << name_of(foreign);
  } catch (const std::invalid_argument& error) {
    for (const char* word : {"CLOSERANKS_ISA", name_of(foreign), "portable"}) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, word, error.what());
    }
  }
}

TEST(Numerics, OracleBuildsTheDocumentedTree) {
  const auto shape = [](int size) {
    return oracle::tree(
        0, size, [](int leaf) { return std::string(1, static_cast<char>('a' + leaf)); },
        [](const std::string& left, const std::string& right) { return '(' + left + right + ')'; });
  };
  EXPECT_EQ(shape(3), "((ab)c)");
  EXPECT_EQ(shape(6), "(((ab)(cd))(ef))");
  EXPECT_EQ(shape(7), "(((ab)(cd))((ef)g))");
}

TEST(Numerics, OracleRoundsAsMlDtypesDoes) {
  const auto code = [](DType dtype, double value) {
    std::byte bytes[sizeof value] = {};
    oracle::write_float(dtype, bytes, value);
    return oracle::read<std::uint16_t>(bytes);
  };
  EXPECT_EQ(code(DType::float8_e4m3fn, 464), 0x7e);
  EXPECT_EQ(code(DType::float8_e4m3fn, 465), 0x7f);
  EXPECT_EQ(code(DType::float8_e4m3fnuz, 247), 0x7f);
  EXPECT_EQ(code(DType::float8_e4m3fnuz, 248), 0x80);
  EXPECT_EQ(code(DType::float8_e4m3fnuz, -1e-9), 0x00);
  EXPECT_EQ(code(DType::float8_e5m2, -61440), 0xfc);
  EXPECT_EQ(code(DType::float8_e5m2fnuz, 57344), 0x7f);
  EXPECT_EQ(code(DType::float16, 65519), 0x7bff);
  EXPECT_EQ(code(DType::bfloat16, 257), 0x4380);
}

TEST(Numerics, FollowsTheTreeForEverySourceCount) {
  for_each_reduction([](DType dtype, Op op) {
    for (const int sources : {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 33, 64}) {
      for (const Values values : {Values::ordinary, Values::extreme, Values::any_bits}) {
        ASSERT_TRUE(matches_oracle(make_problem(dtype, op, sources, 75, values)));
      }
    }
  });
}

TEST(Numerics, ReducesAThousandSources) {
  for_each_reduction([](DType dtype, Op op) {
    ASSERT_TRUE(matches_oracle(make_problem(dtype, op, 1023, 5)));
    if (op != Op::avg) return;
    ASSERT_TRUE(matches_oracle(make_problem(dtype, op, 1024, 261)));
  });
}

TEST(Numerics, AveragesTheLargestIntegersWithoutOverflow) {
  for_each_reduction([](DType dtype, Op op) {
    if (op != Op::avg || oracle::is_float(dtype)) return;
    for (const std::byte fill : {std::byte{0x7f}, std::byte{0x80}, std::byte{0xff}}) {
      ASSERT_TRUE(matches_oracle({dtype, op, std::vector(1024, Bytes(8, fill))}));
    }
  });
}

TEST(Numerics, HandlesEveryTailLength) {
  for_each_reduction([](DType dtype, Op op) {
    std::vector<Call> calls;
    const std::size_t longest = 1 + 130 / item_size(dtype);
    for (std::size_t count = 0; count <= longest; ++count) calls.push_back({.count = count});
    for (const int sources : {2, 3, 4, 5, 6, 7, 8, 9}) {
      ASSERT_TRUE(matches_oracle(make_problem(dtype, op, sources, longest), calls));
    }
  });
}

TEST(Numerics, WritesOverItsSources) {
  for_each_reduction([](DType dtype, Op op) {
    for (const int sources : {1, 2, 3, 9}) {
      const int last = sources - 1;
      ASSERT_TRUE(matches_oracle(make_problem(dtype, op, sources, 3 + 2100 / item_size(dtype)),
                                 {{kSeparate, kAbsent},
                                  {0, kAbsent},
                                  {last, kSeparate},
                                  {kSeparate, 0},
                                  {0, last},
                                  {last, last}}));
    }
  });
}

TEST(Numerics, HandlesEveryNarrowBitPattern) {
  constexpr std::size_t kPatterns = 1 << 16;
  for_each_reduction([](DType dtype, Op op) {
    const std::size_t size = item_size(dtype);
    if (size > 2) return;
    // 8-bit dtypes get every pair. A 16-bit pattern meets a near one, which makes ties common.
    Problem problem{dtype, op, std::vector(2, Bytes(kPatterns * size)), {0.3, -1.7}};
    std::mt19937_64 random;
    for (std::size_t i = 0; i < kPatterns; ++i) {
      const std::size_t partner = size == 1 ? i >> 8 : i ^ (random() & 0x87ff);
      std::memcpy(&problem.sources[0][i * size], &i, size);
      std::memcpy(&problem.sources[1][i * size], &partner, size);
    }
    ASSERT_TRUE(matches_oracle(problem));
    if (op != Op::sum) return;
    problem.sources.pop_back();
    ASSERT_TRUE(matches_oracle(problem));
  });
}

TEST(Numerics, AppliesExtremeFactors) {
  const auto nan_with_full_payload = std::bit_cast<double>(~std::uint64_t{0});
  for_each_reduction([&](DType dtype, Op op) {
    if (op != Op::premul_sum) return;
    for (const double factor : {nan_with_full_payload, HUGE_VAL, -0.0, 1e-40, 1e38, 1e300}) {
      Problem problem = make_problem(dtype, op, 2, 37);
      problem.factors = {factor, factor};
      ASSERT_TRUE(matches_oracle(problem));
    }
  });
}

TEST(Numerics, IgnoresAndRestoresTheCallersFloatMode) {
  std::vector<Call> calls;
  for (const std::uint64_t mode : kHostileModes) {
    calls.push_back({.invoke = [mode](ReduceKernel kernel, const ReduceArgs& args) {
      const std::uint64_t usual = float_mode();
      set_float_mode(mode);
      const std::uint64_t before = float_mode();
      kernel(args);
      const std::uint64_t after = float_mode();
      set_float_mode(usual);
      EXPECT_EQ(after, before);
    }});
  }
  for_each_reduction([&](DType dtype, Op op) {
    for (const int sources : {2, 3, 9}) {
      for (const Values values : {Values::ordinary, Values::extreme}) {
        ASSERT_TRUE(matches_oracle(make_problem(dtype, op, sources, 75, values), calls));
      }
    }
  });
}

}  // namespace
}  // namespace closeranks::internal
