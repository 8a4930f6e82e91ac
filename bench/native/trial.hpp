#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>

#include "backend.hpp"

namespace bench {

/// One rank's buffers for a collective of one size, and what they must hold after a call.
///
/// The data are random integers below 2^10, so a sum is exact in whatever order it is taken.
class Trial {
 public:
  /// A buffer that is split among the ranks shrinks to equal pieces of at least one element.
  /// `out_of_place` concerns all_reduce alone.
  Trial(Collective collective, std::size_t bytes, int rank, int ranks, bool out_of_place);

  /// Writes this rank's input, and spoils an output that is apart from it.
  void fill(std::uint32_t seed);
  /// Writes the whole input again at the speed of memory, after which only fill() makes it
  /// checkable.
  void rewrite();
  Call call(int root) const { return {collective_, input_, output_, root}; }
  /// Whether the output is that of one call after fill().
  bool correct(int root) const;
  /// How many calls may follow a fill() before a sum could overflow.
  int calls_per_fill() const;

 private:
  static constexpr std::size_t kBlockCount = 1024;

  struct Free {
    void operator()(float* memory) const { std::free(memory); }
  };

  /// Adds a rank's input, from an index on, to the sums.
  void add_input(int rank, std::size_t index, std::span<float> sums) const;
  /// The same for the inputs that make up the output from an index on, within one piece.
  void add_expected(std::size_t index, int root, std::span<float> sums) const;

  Collective collective_;
  int rank_;
  int ranks_;
  std::size_t piece_;
  std::uint32_t seed_ = 0;
  std::unique_ptr<float, Free> memory_;
  std::span<float> input_;
  std::span<float> output_;
  std::array<float, kBlockCount> first_inputs_{};
};

}  // namespace bench
