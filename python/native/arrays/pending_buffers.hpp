#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <vector>

// What asynchronous calls have borrowed. All of this needs the GIL.
namespace closeranks {
class Work;
}  // namespace closeranks

namespace closeranks::python {

namespace nb = nanobind;

/// The addresses [first, second).
using Bounds = std::pair<std::intptr_t, std::intptr_t>;

struct BufferRef {
  nb::object owner;
  Bounds written{};  ///< Empty for an input.
};

/// The references of one asynchronous call. If dropped before the call has ended, they last until
/// the first release_ended_refs() after that.
class PendingRefs {
 public:
  PendingRefs() = default;
  /// Made before the call starts, so that nothing can fail once it has.
  explicit PendingRefs(std::vector<BufferRef> refs);

  void lend_to(const Work& work) noexcept;

  class Record;

 private:
  struct Drop {
    void operator()(Record* record) const noexcept;
  };
  std::unique_ptr<Record, Drop> record_;
};

void release_ended_refs();

/// Waits for the pending calls that write within `bounds`, and throws the error of one that fails.
void await_writers(Bounds bounds);

}  // namespace closeranks::python
