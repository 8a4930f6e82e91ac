#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "closeranks/array.hpp"

namespace closeranks::python {

namespace nb = nanobind;

/// Views of NumPy arrays, torch tensors and DLPack objects, whose memory it keeps alive.
/// A bad argument throws closeranks::TypeError or std::invalid_argument.
class Loans {
 public:
  enum class Use { read, write };

  Array borrow(nb::handle object, Use use, const char* name);

  /// For a call that outlasts the caller's statement: `tensor.data = ...` frees a tensor's memory.
  void hold_storages();

 private:
  Array borrow_tensor(nb::handle tensor, Use use, const char* name);
  Array borrow_through_dlpack(nb::handle object, Use use, const char* name);

  std::vector<nb::object> owners_;
};

/// Whether it is a torch tensor or parameter, and of no subclass.
bool is_plain_tensor(nb::handle object);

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
  explicit ArrayKind(nb::handle model);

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
