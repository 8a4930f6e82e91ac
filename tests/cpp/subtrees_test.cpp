#include "numerics/subtrees.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <cfenv>
#include <deque>
#include <random>

#include "numerics_inputs.hpp"
#include "numerics_oracle.hpp"

namespace closeranks::internal {
namespace {

using namespace inputs;

/// Cuts the tree into random parts. Each accumulated one is cut again and reduced on a random
/// instruction set, as if by another host.
class RandomTiling {
 public:
  RandomTiling(const Problem& problem, unsigned seed)
      : problem_(problem),
        count_(problem.sources[0].size() / item_size(problem.dtype)),
        random_(seed) {}

  /// Overwrites a raw part if it has one and a coin says so.
  Bytes finish(Isa isa, unsigned percent_cut) {
    std::vector<Subtree> parts;
    cut(0, problem_.source_count(), percent_cut, parts);
    Buffer* output = &add_buffer(Bytes(problem_.sources[0].size()), kGuardBytes);
    Subtree& part = parts[random_() % parts.size()];
    if (part.raw && chance(50)) {
      output = &add_buffer(problem_.sources[part.first], kGuardBytes);
      part.data = output->data();
    }
    SubtreeReducer(isa, problem_.dtype, problem_.op).finish(parts, count_, output->data());
    EXPECT_TRUE(output->guards_are_intact());
    return {output->contents().begin(), output->contents().end()};
  }

 private:
  static constexpr std::size_t kGuardBytes = 64;

  bool chance(unsigned percent) { return random_() % 100 < percent; }

  Buffer& add_buffer(const Bytes& contents, std::size_t after) {
    return buffers_.emplace_back(contents, 1 + random_() % 16, after);
  }

  void cut(int first, int ranks, unsigned percent_cut, std::vector<Subtree>& parts) {
    if (ranks == 1 && chance(75)) {
      parts.push_back(
          {first, 1, true, add_buffer(problem_.sources[first], 0).data(), problem_.factors[first]});
    } else if (ranks > 1 && chance(percent_cut)) {
      const int left = static_cast<int>(std::bit_floor(ranks - 1U));
      cut(first, left, percent_cut, parts);
      cut(first + left, ranks - left, percent_cut, parts);
    } else {
      parts.push_back(accumulate(first, ranks));
    }
  }

  Subtree accumulate(int first, int ranks) {
    std::vector<Subtree> parts;
    cut(first, ranks, 70, parts);
    const SubtreeReducer reducer(isas_[random_() % isas_.size()], problem_.dtype, problem_.op);
    Buffer& output = add_buffer(Bytes(count_ * reducer.accumulator_size()), kGuardBytes);
    reducer.accumulate(parts, count_, output.data());
    EXPECT_TRUE(output.guards_are_intact());
    return {first, ranks, false, output.data(), /*factor=*/NAN};
  }

  const Problem& problem_;
  std::size_t count_;
  std::mt19937 random_;
  std::vector<Isa> isas_ = supported_isas();
  std::deque<Buffer> buffers_;
};

Bytes reduce_with_kernel(Isa isa, const Problem& problem) {
  std::vector<const std::byte*> sources;
  sources.reserve(problem.sources.size());
  for (const Bytes& source : problem.sources) sources.push_back(source.data());
  Bytes result(problem.sources[0].size());
  find_reduce_kernel(isa, problem.dtype, problem.op)(
      {sources.data(), problem.source_count(), result.size() / item_size(problem.dtype),
       result.data(), nullptr, problem.factors.data()});
  return result;
}

void check_tilings(const Problem& problem, std::initializer_list<unsigned> percents_cut,
                   int rounding = FE_TONEAREST) {
  const Bytes expected = oracle::reduce(problem);
  RandomTiling tiling(problem, expected.size() * 101 + problem.source_count());
  for (const Isa isa : supported_isas()) {
    const Bytes from_kernel = reduce_with_kernel(isa, problem);
    for (const unsigned percent_cut : percents_cut) {
      std::fesetround(rounding);
      const Bytes actual = tiling.finish(isa, percent_cut);
      const int rounding_after = std::fegetround();
      std::fesetround(FE_TONEAREST);
      ASSERT_EQ(rounding_after, rounding);
      for (const Bytes* reference : {&expected, &from_kernel}) {
        ASSERT_EQ(oracle::first_difference(problem.dtype, actual, *reference), std::nullopt)
            << name_of(isa) << ' ' << name_of(problem.op) << " of " << problem.source_count() << ' '
            << name_of(problem.dtype) << " ranks, " << actual.size() << " bytes";
      }
    }
  }
}

TEST(Subtrees, AccumulatorsHaveOneSizeOnEveryInstructionSet) {
  for_each_reduction([](DType dtype, Op op) {
    std::size_t expected = item_size(dtype);
    if (oracle::narrow_float(dtype) != nullptr) expected = 4;
    if (op == Op::avg && !oracle::is_float(dtype)) expected = expected < 8 ? 8 : 16;
    for (const Isa isa : supported_isas()) {
      EXPECT_EQ(SubtreeReducer(isa, dtype, op).accumulator_size(), expected);
    }
  });
}

TEST(Subtrees, AnyTilingGivesTheBitsOfTheWholeTree) {
  std::mt19937 random(1);
  for_each_reduction([&](DType dtype, Op op) {
    for (int ranks = 1; ranks <= 70; ++ranks) {
      const auto values = static_cast<Values>(random() % 3);
      check_tilings(make_problem(dtype, op, ranks, 1 + random() % 40, values), {75});
    }
  });
}

TEST(Subtrees, SumsOfFewPartsHandleEveryTailLength) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::complex64}) {
    for (int ranks = 2; ranks <= 16; ++ranks) {
      for (std::size_t count = 0; count <= 35; ++count) {
        check_tilings(make_problem(dtype, Op::sum, ranks, count), {50, 80, 100});
      }
    }
  }
}

TEST(Subtrees, SpansSeveralBlocks) {
  for_each_reduction([](DType dtype, Op op) {
    check_tilings(make_problem(dtype, op, 7, 2101), {60, 100});
  });
}

TEST(Subtrees, ReducesThousandsOfParts) {
  for (const DType dtype : {DType::int64, DType::bfloat16, DType::float32}) {
    check_tilings(make_problem(dtype, Op::avg, 4096, 19), {90, 100});
  }
}

TEST(Subtrees, IgnoresTheCallersRoundingMode) {
  for_each_reduction([](DType dtype, Op op) {
    check_tilings(make_problem(dtype, op, 11, 37), {50, 100}, FE_UPWARD);
  });
}

}  // namespace
}  // namespace closeranks::internal
