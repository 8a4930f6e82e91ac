#pragma once

#include <gtest/gtest.h>

#include <random>

#include "numerics_oracle.hpp"

// Seeded problems and guarded buffers for the tests of reductions.
namespace closeranks::internal::inputs {

using oracle::Bytes;
using oracle::Problem;

constexpr Op kOps[] = {Op::sum,     Op::avg,    Op::prod,    Op::min,       Op::max,
                       Op::bit_and, Op::bit_or, Op::bit_xor, Op::premul_sum};

template <class Visit>
void for_each_reduction(const Visit& visit) {
  for (int index = 0; index < static_cast<int>(DType::opaque); ++index) {
    for (const Op op : kOps) {
      const auto dtype = static_cast<DType>(index);
      if (oracle::is_defined(dtype, op) && !testing::Test::HasFailure()) visit(dtype, op);
    }
  }
}

enum class Values {
  ordinary,  ///< Floats of similar size, so that the order of additions shows in the result.
  extreme,   ///< Zeros, subnormals, limits, infinities and NaNs.
  any_bits,
};

inline void write_number(DType dtype, Values values, std::mt19937_64& random, std::byte* to) {
  const std::size_t size = oracle::part_size(dtype);
  std::uint64_t bits = random();
  if (values == Values::ordinary && oracle::is_float(dtype)) {
    const double magnitude = 0.25 + 2 * std::ldexp(static_cast<double>(bits), -64);
    oracle::write_float(dtype, to, bits % 2 == 0 ? magnitude : -magnitude);
    return;
  }
  if (values == Values::ordinary) bits = dtype == DType::boolean && bits % 3 == 0 ? 0 : bits | 1;
  if (values == Values::extreme) {
    const std::uint64_t sign = std::uint64_t{1} << (8 * size - 1);
    std::uint64_t infinity = sign / 2;
    if (oracle::is_float(dtype)) {
      oracle::write_float(dtype, reinterpret_cast<std::byte*>(&infinity), INFINITY);
      infinity &= sign - 1;
    }
    const std::uint64_t magnitudes[] = {
        0, 0, 0, 1, 3, sign >> 6, sign - 1, infinity - 1, infinity, infinity + 1};
    bits = magnitudes[random() % std::size(magnitudes)] | (bits & sign);
  }
  std::memcpy(to, &bits, size);
}

inline Problem make_problem(DType dtype, Op op, int source_count, std::size_t count,
                            Values values = Values::ordinary) {
  std::mt19937_64 random(count * 10007 + source_count);
  Problem problem{dtype, op};
  for (int source = 0; source < source_count; ++source) {
    Bytes& bytes = problem.sources.emplace_back(count * item_size(dtype));
    for (std::size_t at = 0; at < bytes.size(); at += oracle::part_size(dtype)) {
      write_number(dtype, values, random, &bytes[at]);
    }
    problem.factors.push_back(std::uniform_real_distribution(-2.0, 2.0)(random));
  }
  return problem;
}

/// Misaligned bytes with guards around them. A source has no guard after it, so that
/// AddressSanitizer sees a read past its end.
class Buffer {
 public:
  Buffer(std::span<const std::byte> contents, std::size_t before, std::size_t after)
      : storage_(before + contents.size() + after, kGuard), before_(before), after_(after) {
    std::copy(contents.begin(), contents.end(), data());
  }

  std::byte* data() { return storage_.data() + before_; }
  std::span<const std::byte> contents() { return {data(), storage_.size() - before_ - after_}; }

  bool guards_are_intact() const {
    const auto is_guard = [](std::byte value) { return value == kGuard; };
    return std::all_of(storage_.begin(), storage_.begin() + before_, is_guard) &&
           std::all_of(storage_.end() - after_, storage_.end(), is_guard);
  }

 private:
  static constexpr std::byte kGuard{0xa5};

  Bytes storage_;
  std::size_t before_;
  std::size_t after_;
};

}  // namespace closeranks::internal::inputs
