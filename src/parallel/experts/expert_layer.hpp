#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "closeranks/experts.hpp"
#include "parallel/experts/combining.hpp"
#include "parallel/experts/dispatching.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks::internal {

/// The implementation of a Batch.
struct BatchState {
  /// Throws unless the dispatch has ended well.
  const Delivery& finished() const;
  /// Serves for later calls with the same routing, and keeps no rows alive.
  BatchState without_rows() const;

  std::shared_ptr<Delivery> delivery;
  Work work;
  std::weak_ptr<const void> owner;
};

/// The implementation of Experts, in C++ and in Python. A call with a bad argument still takes its
/// place in the order of collectives, and then throws.
class ExpertLayer : public std::enable_shared_from_this<ExpertLayer> {
 public:
  ExpertLayer(std::shared_ptr<CommunicatorImpl> impl, int num_experts,
              const ExpertOptions& options);

  /// The communicator and the placement on it, which change together.
  struct Site {
    std::shared_ptr<CommunicatorImpl> impl;
    std::shared_ptr<const Placement> placement;
  };
  Site site() const;
  const ExpertCounts& counts() const { return counts_; }

  /// `purpose` is the Call::purpose of a blocking call.
  BatchState dispatch(const Array& tokens, const Array& expert_ids, const DispatchOptions& options,
                      Mode mode, std::string_view purpose = {});
  /// Dispatches other rows with the routing of `batch`.
  BatchState dispatch_again(const Array& tokens, const BatchState& batch, Wire wire);
  Work combine(Combining::Arguments arguments, const BatchState& batch, Wire wire, Mode mode);

  void move_to(std::shared_ptr<CommunicatorImpl> impl);
  std::vector<int> rebalance();
  std::vector<int> elastic_numbering(std::span<const std::int32_t> elastic_info) const;

 private:
  const Delivery& own_delivery(const BatchState& batch, const Site& site) const;
  BatchState start(const Site& site, const Array& tokens, Delivery delivery, Wire wire, Mode mode,
                   std::string_view purpose = {});

  const ExpertCounts counts_;
  mutable std::mutex mutex_;
  Site site_;
};

}  // namespace closeranks::internal
