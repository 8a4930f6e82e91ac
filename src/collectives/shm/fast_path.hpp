#pragma once

#include <cstddef>
#include <vector>

#include "collectives/call.hpp"
#include "collectives/check/signature.hpp"
#include "collectives/shm/adaptive_copy.hpp"
#include "numerics/reduce.hpp"
#include "transport/shm/control_block.hpp"
#include "transport/shm/slots.hpp"

namespace closeranks::internal {

/// The commonest calls, small blocking ones of contiguous arrays on one host, without a request or
/// a task: those cost several times the exchange itself. Peers see exactly the step that the
/// general way takes, so if they are late or disagree, the general way takes that step again.
class FastPath {
 public:
  FastPath(Slots& slots, const ShmControlBlock& control_block, AdaptiveCopy& adaptive_copy, Isa isa,
           bool one_host);

  /// If so, the arguments are valid.
  bool applies(const PlainCall& call);

  /// Straight after applies(), with no other call in progress. True if the call is done.
  bool attempt(const PlainCall& call);

 private:
  bool plan_whole(const PlainCall& call, const Array& input);
  bool plan_pieces(const PlainCall& call);
  bool find_kernel(const PlainCall& call);
  void stage(const PlainCall& call);
  bool all_agree();
  void deliver(const PlainCall& call);

  Slots& slots_;
  const ShmControlBlock& control_block_;
  AdaptiveCopy& adaptive_copy_;
  Isa isa_;
  bool one_host_;
  std::size_t one_step_limit_;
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
