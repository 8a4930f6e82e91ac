#include "trial.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <new>

namespace bench {
namespace {

constexpr std::size_t kPageBytes = 4096;
constexpr int kValueBits = 10;

std::size_t whole_pages(std::size_t count) {
  constexpr std::size_t kPerPage = kPageBytes / sizeof(float);
  return (count + kPerPage - 1) / kPerPage * kPerPage;
}

}  // namespace

Trial::Trial(Collective collective, std::size_t bytes, int rank, int ranks, bool out_of_place)
    : collective_(collective), rank_(rank), ranks_(ranks) {
  const bool whole = collective == Collective::all_reduce || collective == Collective::broadcast;
  const bool in_place = whole && (collective == Collective::broadcast || !out_of_place);
  const std::size_t pieces = whole ? 1 : ranks;
  piece_ = std::max<std::size_t>(bytes / sizeof(float) / pieces, 1);
  const std::size_t inputs = collective == Collective::all_gather ? piece_ : piece_ * pieces;
  const std::size_t outputs = collective == Collective::reduce_scatter ? piece_ : piece_ * pieces;
  const std::size_t output_offset = in_place ? 0 : whole_pages(inputs);
  const std::size_t total = (output_offset + whole_pages(outputs)) * sizeof(float);
  memory_.reset(static_cast<float*>(std::aligned_alloc(kPageBytes, total)));
  if (!memory_) throw std::bad_alloc();
  input_ = {memory_.get(), inputs};
  output_ = {memory_.get() + output_offset, outputs};
}

void Trial::fill(std::uint32_t seed) {
  seed_ = seed;
  if (output_.data() != input_.data()) {
    std::ranges::fill(output_, std::numeric_limits<float>::quiet_NaN());
  }
  std::ranges::fill(input_, 0.0F);
  add_input(rank_, 0, input_);
  std::copy_n(input_.begin(), std::min(kBlockCount, input_.size()), first_inputs_.begin());
}

void Trial::rewrite() {
  for (std::size_t i = 0; i < input_.size(); i += kBlockCount) {
    std::copy_n(first_inputs_.begin(), std::min(kBlockCount, input_.size() - i), &input_[i]);
  }
}

bool Trial::correct(int root) const {
  for (std::size_t i = 0; i < output_.size();) {
    std::array<float, kBlockCount> block{};
    const auto expected = std::span(block).first(std::min(kBlockCount, piece_ - i % piece_));
    add_expected(i, root, expected);
    if (!std::equal(expected.begin(), expected.end(), &output_[i])) return false;
    i += expected.size();
  }
  return true;
}

int Trial::calls_per_fill() const {
  if (collective_ != Collective::all_reduce || ranks_ == 1) return std::numeric_limits<int>::max();
  // Each sum in place multiplies the values by the number of ranks.
  const int headroom = std::numeric_limits<float>::max_exponent - 1 - kValueBits;
  return static_cast<int>(headroom / std::log2(ranks_));
}

// A hash, so that any rank can work out any other's input without being told.
void Trial::add_input(int rank, std::size_t index, std::span<float> sums) const {
  auto key = static_cast<std::uint32_t>(index) + (seed_ * ranks_ + rank + 1) * 0x9e3779b9U;
  for (float& sum : sums) {
    std::uint32_t bits = key++;
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
    sum += static_cast<float>(static_cast<std::int32_t>(bits) >> (31 - kValueBits));
  }
}

void Trial::add_expected(std::size_t index, int root, std::span<float> sums) const {
  const auto source = static_cast<int>(index / piece_);
  const std::size_t own_piece = rank_ * piece_;
  switch (collective_) {
    case Collective::all_reduce:
      for (int rank = 0; rank < ranks_; ++rank) add_input(rank, index, sums);
      break;
    case Collective::all_gather:
      add_input(source, index % piece_, sums);
      break;
    case Collective::reduce_scatter:
      for (int rank = 0; rank < ranks_; ++rank) add_input(rank, own_piece + index, sums);
      break;
    case Collective::all_to_all:
      add_input(source, own_piece + index % piece_, sums);
      break;
    case Collective::broadcast:
      add_input(root, index, sums);
      break;
  }
}

}  // namespace bench
