#pragma once

#include <cstddef>
#include <vector>

#include "closeranks/array.hpp"
#include "numerics/reduce.hpp"
#include "transport/notices.hpp"
#include "transport/slots.hpp"

namespace closeranks::internal {

/// The commonest call, a small blocking all_reduce of plain arrays on one host, without a request
/// or a task: those cost several times the exchange itself. Peers see exactly the step that the
/// general way takes, so if they are late or disagree, the general way takes that step again.
class Shortcut {
 public:
  Shortcut(Slots& slots, const Notices& notices, Isa isa, bool one_host);

  /// If so, the arguments are valid.
  bool applies(const Array& input, const Array& output, Op op);

  /// Straight after applies(), with no other call in progress. True if the call is done.
  bool attempt(const Array& input, const Array& output, Reduction reduction);

 private:
  Slots& slots_;
  const Notices& notices_;
  Isa isa_;
  std::size_t limit_;
  std::vector<const std::byte*> sources_;
  DType dtype_ = DType::opaque;
  Op op_ = Op::sum;
  ReduceKernel kernel_ = nullptr;
};

}  // namespace closeranks::internal
