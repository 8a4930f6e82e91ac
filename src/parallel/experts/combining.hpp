#pragma once

#include <memory>
#include <vector>

#include "collectives/routine.hpp"
#include "numerics/weighted_sum.hpp"
#include "parallel/experts/routing.hpp"
#include "parallel/experts/row_transfer.hpp"

namespace closeranks::internal {

/// Every row goes back to its token's rank as it is, and is added there in the order of the
/// choices. So the bits do not depend on where the experts are.
class Combining final : public Routine {
 public:
  /// `weights` has one for each of this rank's Choices::copies.
  Combining(Array outputs, Array result, std::vector<float> weights, RowFormat format,
            WeightedSum sum, std::shared_ptr<const Routing> routing);

  std::uint64_t digest() const override;
  std::map<std::string, std::string> fields() const override;
  Task run(Exchange& exchange, std::uint64_t largest_note) override;

 private:
  /// Where the tokens from `first` must end to pass in one step, or `last` if not even one does.
  std::size_t end_of_step(std::size_t first, std::size_t last, std::size_t rows_per_lane);
  void plan(int rank, std::size_t first, std::size_t last, std::byte*& room);
  void add_up(int rank, std::size_t first, std::size_t last);

  const Array outputs_;
  const Array result_;
  const std::vector<float> weights_;
  RowFormat format_;
  const WeightedSum sum_;
  const std::shared_ptr<const Routing> routing_;

  RowLists outgoing_;
  std::vector<Region> incoming_;
  std::vector<std::size_t> row_counts_;  ///< By rank.
  std::vector<const std::byte*> terms_;
  std::vector<float> term_weights_;
  Bytes unpacked_;
  Bytes contiguous_;
};

}  // namespace closeranks::internal
