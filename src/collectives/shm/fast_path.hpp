#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "base/spin_wait.hpp"
#include "collectives/context.hpp"
#include "transport/shm/control_block.hpp"

namespace closeranks::internal {

/// Runs small blocking calls of contiguous arrays on one host without a request or a task, which
/// cost several times the step itself. Peers see exactly the step that the CollectiveRunner would
/// take, so if they are late or disagree, the runner takes that step again.
class FastPath {
 public:
  FastPath(CollectiveContext& context, const ShmControlBlock& control_block, bool enabled);

  /// True only for a call that validate() would accept.
  bool applies(const PlainCall& call);

  /// Straight after applies(), with no other call in progress. True if the call is done.
  bool attempt(const PlainCall& call, SpinWait& spin);

 private:
  bool plan_whole(const PlainCall& call, const Array& input);
  bool plan_pieces(const PlainCall& call);
  bool find_kernel(const PlainCall& call);
  void stage(const PlainCall& call);
  void deliver(const PlainCall& call);

  CollectiveContext& context_;
  Slots& slots_;
  const ShmControlBlock& control_block_;
  bool enabled_;
  std::array<std::size_t, kTraits.size()> limits_{};  ///< fast_path_limit(), by collective.
  std::vector<const std::byte*> sources_;
  DType dtype_ = DType::opaque;
  Op op_ = Op::sum;
  ReduceKernel kernel_ = nullptr;

  // The call that applies.
  Signature signature_;
  std::size_t piece_ = 0;    ///< The bytes that one rank gets from another.
  std::size_t lane_ = 0;     ///< Zero if all ranks read the same piece of a slot.
  std::size_t payload_ = 0;  ///< As Slots::outbox() takes it.
};

}  // namespace closeranks::internal
