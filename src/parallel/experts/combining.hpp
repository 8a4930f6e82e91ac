#pragma once

#include <memory>
#include <vector>

#include "collectives/custom_collective.hpp"
#include "numerics/weighted_sum.hpp"
#include "parallel/experts/dispatching.hpp"
#include "parallel/experts/row_transfer.hpp"

namespace closeranks::internal {

/// Every row goes back to its token's rank as it is, and is added there in the order of the
/// choices. So the bits do not depend on where the experts are.
class Combining final : public CustomCollective {
 public:
  struct Arguments {
    Array outputs;
    Array weights;
    Array result;
    /// A backward pass uses the weights of a token that lost experts as they are.
    bool backward = false;
    /// The caller could not allocate a `result`. All ranks then throw Mismatch.
    bool out_of_memory = false;
  };

  Combining(Arguments arguments, RowFormat format, WeightedSum sum, const Delivery& delivery);

  std::uint64_t digest() const override;
  std::map<std::string, std::string> fields() const override;
  std::uint64_t aux() const override;
  Task run(CollectiveContext& context, std::uint64_t largest_aux) override;

 private:
  /// Where the tokens from `first` must end to pass in one step, or `last` if not even one does.
  std::size_t end_of_step(std::size_t first, std::size_t last, std::size_t rows_per_lane);
  void plan(int rank, std::size_t first, std::size_t last, std::byte*& room);
  void add_up(int rank, std::size_t first, std::size_t last);

  const Arguments given_;
  RowFormat format_;
  const WeightedSum sum_;
  const std::shared_ptr<const Routing> routing_;
  const std::shared_ptr<const Choices> choices_;

  std::vector<float> weights_;  ///< One for each of Choices::copies.
  RowLists outgoing_;
  std::vector<Region> incoming_;
  std::vector<std::size_t> row_counts_;  ///< By rank.
  std::vector<const std::byte*> terms_;
  std::vector<float> term_weights_;
  Bytes decoded_;
  Bytes contiguous_;
};

}  // namespace closeranks::internal
