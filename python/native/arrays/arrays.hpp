#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "arrays/pending_buffers.hpp"
#include "arrays/tensors.hpp"
#include "closeranks/array.hpp"

namespace closeranks::python {

namespace nb = nanobind;

/// Views of NumPy arrays, torch tensors and DLPack objects, whose memory it keeps alive.
/// A bad argument throws closeranks::TypeError or std::invalid_argument.
class BufferRefs {
 public:
  /// `fill` is for the buffer of a NewArray, which needs none of the checks.
  enum class Use { read, write, fill };

  Array borrow(nb::handle object, Use use, const char* name);

  /// For a call that will outlast the caller's statement, after its last borrow().
  void hold_storages();
  /// Once that call has started. The memory then lasts until it ends, even if this goes first.
  void lend_to(const Work& work) noexcept { pending_.lend_to(work); }

 private:
  std::vector<BufferRef> refs_;
  PendingRefs pending_;
};

/// The memory of a NumPy array or a dense CPU tensor, which Python is about to read; nothing for
/// any other object. Throws std::invalid_argument if a tensor's storage is too short.
std::optional<Bounds> checked_memory(nb::handle object, const char* name);

/// An output that the library makes for the caller.
struct NewArray {
  nb::object buffer;
  /// If set, the caller's kind of array is made from `buffer` by this function.
  nb::object convert;
};

/// An uninitialised array with the dtype of `model`, whose view is `view`.
NewArray allocate_like(nb::handle model, const Array& view, const std::vector<std::int64_t>& shape);

/// A caller's kind of array, for results whose size is known only after the call.
class ArrayKind {
 public:
  /// Throws closeranks::TypeError if that kind cannot hold `dtype`.
  ArrayKind(nb::handle model, DType dtype);

  /// An array over `memory`, which it keeps alive. `dtype` is the model's, uint8, int8, int64 or
  /// float32.
  nb::object adopt(std::shared_ptr<void> memory, DType dtype,
                   const std::vector<std::size_t>& shape) const;

 private:
  nb::object numpy_dtype_;  ///< Set for NumPy.
  nb::object from_dlpack_;  ///< Set for any other library.
  bool takes_capsule_ = false;
};

std::vector<std::int64_t> shape_of(const Array& array);

}  // namespace closeranks::python
