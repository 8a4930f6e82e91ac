#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "closeranks/communicator.hpp"

namespace closeranks {

namespace internal {
class ExpertLayer;
struct BatchState;
}  // namespace internal

#pragma GCC visibility push(default)

struct ExpertOptions {
  /// How many ranks hold each routed expert: by default 1, or the most that `placement` has.
  std::optional<int> replicas{};
  /// Experts that every active token goes to. Their ids follow the routed ones.
  int shared_experts = 0;
  /// How many ranks hold only those: a multiple of their number, and by default that number or as
  /// many as `placement` has.
  std::optional<int> shared_expert_ranks{};
  /// For each expert, the ranks that hold it. By default the first ranks hold the shared experts,
  /// and the others equal runs of the routed ones.
  std::optional<std::vector<std::vector<int>>> placement{};
};

struct DispatchOptions {
  /// Bools, of shape (tokens) or (tokens, k). Where it is false, the id counts as -1.
  Array mask{};
  Wire wire = Wire::none;
  /// Hands over the wire format's codes and scales instead of the values.
  bool keep_quantized = false;
  /// Skips an expert that has no replica. Otherwise choosing one makes every rank throw Error.
  bool drop_missing = false;
};

/// The tokens that one dispatch brought to this rank. Its views last as long as any copy of it.
class Batch {
 public:
  /// All methods but these two throw unless the dispatch has ended well.
  void wait() const;
  bool done() const;

  /// (rows, hidden), by local expert, then by source rank, then by token. Codes are uint8, or int8.
  Array rows() const;
  /// With keep_quantized, one for each 128 values of a row.
  std::span<const float> scales() const;
  std::span<const int> local_experts() const;
  /// How many rows each local expert has.
  std::span<const std::int64_t> counts() const;
  /// How many rows each expert has, over all ranks.
  std::span<const std::int64_t> load() const;
  /// This rank's tokens that lost an expert to drop_missing.
  std::vector<std::int64_t> dropped() const;

 private:
  friend class Experts;
  explicit Batch(std::shared_ptr<internal::BatchState> state);

  std::shared_ptr<internal::BatchState> state_;
};

/// Sends tokens to the ranks that hold their experts, and brings the results back. dispatch(),
/// combine() and rebalance() are collectives of the communicator.
class Experts {
 public:
  Experts(Communicator& comm, int num_experts, const ExpertOptions& options = {});

  /// `tokens` is (tokens, hidden), and `expert_ids` is (tokens, k) of int32 or int64, where -1
  /// skips. Ranks may have different numbers of tokens.
  Batch dispatch(const Array& tokens, const Array& expert_ids, const DispatchOptions& options = {},
                 Mode mode = Mode::blocking);
  /// `outputs` has a row for each of the batch's. A token's result is the sum of its rows times its
  /// `weights`, in fp32 and in k order, then of its shared experts' rows, rounded once.
  Work combine(const Array& outputs, const Batch& batch, const Array& weights, const Array& result,
               Mode mode = Mode::blocking, Wire wire = Wire::none);

  /// For each expert, the ranks that hold it.
  std::vector<std::vector<int>> placement() const;
  std::vector<int> local_experts() const;

  /// Goes on with a communicator from shrink() or grow(), in which members keep their experts.
  void move_to(Communicator& comm);
  /// Restores the replicas and evens out the ranks, with the fewest loads. Returns the experts that
  /// this rank must load. A newcomer starts from a placement in which no expert has a rank.
  std::vector<int> rebalance();
  /// For each routed id of Ascend's numbering under this table, the expert's id here.
  std::vector<int> elastic_numbering(std::span<const std::int32_t> elastic_info) const;

 private:
  std::shared_ptr<internal::ExpertLayer> layer_;
};

#pragma GCC visibility pop

}  // namespace closeranks
