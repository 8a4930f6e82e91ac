#pragma once

#include <cstdint>

#include "base/wire.hpp"
#include "transport/notices.hpp"

namespace closeranks::internal {

/// What ranks on different hosts tell each other about a communicator.
struct Bulletin {
  enum class Kind : std::uint32_t {
    fault,    ///< The sender fails every collective from `call` on.
    leaving,  ///< The sender has closed the communicator.
    inquiry,  ///< Who on your host has not entered `call`?
    answer,   ///< These, in `fault.ranks`.
  };

  Bytes encode() const;
  /// Throws closeranks::Error unless `bytes` is a bulletin of a communicator of `size` ranks.
  static Bulletin decode(ByteSpan bytes, int size);

  Kind kind;
  std::uint64_t call = 0;
  Fault fault{};
};

}  // namespace closeranks::internal
