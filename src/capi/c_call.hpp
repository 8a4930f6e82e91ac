#pragma once

#include <cstddef>
#include <cstdint>

#include "closeranks/closeranks.h"
#include "closeranks/communicator.hpp"
#include "collectives/call.hpp"

namespace closeranks::internal {

/// What C passes to a collective that moves data.
struct CArguments {
  const void* input;
  void* output;
  std::size_t count;
  closeranks_dtype dtype;
  const closeranks_call_options* options;
  closeranks_op op = CLOSERANKS_SUM;
  int root = 0;
};

/// Turns C's arguments into those of the C++ API. A bad one throws std::invalid_argument, after it
/// has taken the collective's turn as the C++ API would.
class CCall {
 public:
  static Call convert(Communicator& comm, Collective collective, const CArguments& given,
                      Mode mode);
  /// For a collective that answers through `result`, which must not be null.
  static void require_result(Communicator& comm, Collective collective, const void* result,
                             const char* name);

  /// For send and recv, which have no turn.
  static Array array(const void* data, std::size_t count, closeranks_dtype dtype);
  static Array array(void* data, std::size_t count, closeranks_dtype dtype);
};

}  // namespace closeranks::internal
