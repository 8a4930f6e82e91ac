#pragma once

#include <cstdint>
#include <vector>

#include "base/serialize.hpp"
#include "transport/shm/control_block.hpp"

namespace closeranks::internal {

Bytes encode_fault(const Fault& fault);
/// Throws closeranks::Error for malformed bytes.
Fault decode_fault(ByteSpan bytes);

/// What ranks on different hosts tell each other about a communicator.
struct FaultMessage {
  enum class Kind : std::uint32_t {
    fault,    ///< The sender fails every collective from `call` on.
    leaving,  ///< The sender has closed the communicator.
    inquiry,  ///< Asks which ranks of the receiver's host have not entered `call`.
    answer,   ///< Lists those ranks.
  };

  Bytes encode() const;
  /// Throws closeranks::Error unless `bytes` is a fault message for a communicator of `size` ranks.
  static FaultMessage decode(ByteSpan bytes, int size);

  Kind kind;
  std::uint64_t call = 0;
  Fault fault{};
  std::vector<int> late;    ///< In an answer: the ranks that are in no call.
  std::vector<int> behind;  ///< And those that are still in an earlier one.
};

}  // namespace closeranks::internal
