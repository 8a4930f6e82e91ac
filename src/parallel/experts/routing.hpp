#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "closeranks/array.hpp"
#include "parallel/experts/counters.hpp"
#include "parallel/experts/placement.hpp"

namespace closeranks::internal {

/// For each token of one rank, its top-k choices and then its shared experts. Each is the number of
/// a copy, or kSkipped, or missing_mark(expert).
class Choices {
 public:
  static constexpr std::int32_t kSkipped = -1;
  /// Its own inverse.
  static constexpr std::int32_t missing_mark(std::int32_t expert) { return -2 - expert; }

  /// Checks the shapes and dtypes, and reads nothing yet. `mask` may be absent.
  Choices(const Placement& placement, Array expert_ids, Array mask, bool drop_missing);

  /// Fills `copies` and `dropped`, unless it has already. Throws std::invalid_argument for a bad
  /// id.
  void read(const Placement& placement, int rank);

  std::vector<std::int64_t> tokens_with_drops() const;
  /// One weight for each of `copies`. If it may `renormalise`, the weights of a token that lost
  /// routed experts keep their sum.
  std::vector<float> spread_weights(const Array& weights, bool renormalise) const;

  std::size_t tokens;
  std::size_t top_k;
  std::size_t columns;
  std::vector<std::int32_t> copies;
  /// Indices of `copies` that were skipped for lack of a replica.
  std::vector<std::size_t> dropped;

 private:
  bool masks_tokens() const { return mask_.axes().size() == 1 && mask_.count() == tokens; }
  std::vector<std::int64_t> active_ids() const;

  Array expert_ids_;
  Array mask_;
  bool drop_missing_;
  bool read_ = false;
};

/// Where the tokens of all ranks go in one dispatch, and what that means for this rank's rows.
class Routing {
 public:
  /// Each rank's part of the table starts with this many words, which name the dispatch.
  static constexpr std::size_t kHeader = 2;

  struct Arrival {
    std::size_t token;
    std::size_t row;
  };

  /// Parts have room for `tokens` each. Throws closeranks::Error for a table that is malformed.
  Routing(std::shared_ptr<const Placement> placement, int rank, int ranks, std::size_t tokens,
          std::size_t columns, std::vector<std::int32_t> table);

  const Placement& placement() const { return *placement_; }
  int rank() const { return rank_; }
  /// The same on all ranks, and different for each dispatch.
  std::uint64_t name() const { return name_; }
  /// The most that any rank has.
  std::size_t tokens() const { return tokens_; }
  std::size_t columns() const { return columns_; }
  std::span<const std::int32_t> choices(int source, std::size_t token) const {
    return {&table_[source * part_ + kHeader + token * columns_], columns_};
  }
  /// Whether the token goes to any rank for which `test` holds.
  template <class Test>
  bool reaches(int source, std::size_t token, Test&& test) const {
    for (const std::int32_t copy : choices(source, token)) {
      if (copy >= 0 && test(placement_->rank_of(copy))) return true;
    }
    return false;
  }

  /// The experts that were chosen and have no replica. If there are any, nothing moves.
  const std::vector<int>& missing() const { return missing_; }
  /// Rows by expert, over all ranks. This and counts() are worked out on first use, so that a
  /// dispatch costs nothing for experts that no token chose.
  const std::vector<std::int64_t>& load() const;
  std::span<const int> local_experts() const { return placement_->experts_on(rank_); }
  /// Rows by local expert.
  const std::vector<std::int64_t>& counts() const;
  std::size_t rows() const { return column_of_row_.size(); }
  /// The most that any rank gets.
  std::size_t most_rows() const { return most_rows_; }
  const std::vector<std::int64_t>& column_of_row() const { return column_of_row_; }
  /// The rows of the tokens [first, last) of `source`, by token and then by column.
  std::span<const Arrival> arrivals(int source, std::size_t first, std::size_t last) const;

 private:
  std::span<const std::int32_t> choices_of(int source) const {
    return std::span(table_).subspan(source * part_ + kHeader, part_ - kHeader);
  }
  void tally(int ranks, Counters& by_local_expert);
  void number_rows(int ranks, Counters& by_local_expert);

  std::shared_ptr<const Placement> placement_;
  int rank_;
  std::size_t tokens_;
  std::size_t columns_;
  std::size_t part_;
  std::vector<std::int32_t> table_;
  std::uint64_t name_ = 0;
  std::vector<int> missing_;
  std::size_t most_rows_ = 0;
  /// For each local expert that has rows, its index and their number.
  std::vector<std::pair<int, std::size_t>> chosen_;
  std::vector<std::int64_t> column_of_row_;
  std::vector<std::vector<Arrival>> arrivals_;
  mutable std::mutex mutex_;
  mutable std::vector<std::int64_t> load_;
  mutable std::vector<std::int64_t> counts_;
};

}  // namespace closeranks::internal
