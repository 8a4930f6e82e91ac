#include "arrays/arrays.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "arrays/dlpack.hpp"
#include "arrays/make_array.hpp"
#include "closeranks/errors.hpp"
#include "support/objects.hpp"

namespace closeranks::python {
namespace {

using internal::concat;
using internal::ItemType;
using Use = BufferRefs::Use;

/// The head of every NumPy array, which is part of NumPy's stable ABI. Reading it needs no NumPy
/// headers and, unlike the buffer protocol, works for the dtypes of ml_dtypes.
struct NumpyArray {
  static constexpr int kWritable = 0x400;

  PyObject head;
  void* data;
  int ndim;
  const Py_ssize_t* shape;
  const Py_ssize_t* strides;
  PyObject* base;
  PyObject* dtype;
  int flags;
};

// What these functions cache is never released, since that would happen after Python has gone.
nb::handle numpy_attribute(const char* name) {
  return nb::object(nb::module_::import_("numpy").attr(name)).release();
}

nb::handle ndarray_type() {
  static nb::handle type;
  if (!type) type = numpy_attribute("ndarray");
  return type;
}

bool is_numpy_array(nb::handle object) { return is_instance(object, ndarray_type()); }

bool is_numpy_scalar(nb::handle object) {
  static nb::handle type;
  if (!type) type = numpy_attribute("generic");
  return is_instance(object, type);
}

ItemType numpy_item_type(nb::handle dtype, const char* name) {
  constexpr std::size_t kMostRemembered = 64;
  static auto& known = *new std::vector<std::pair<PyObject*, ItemType>>;
  for (const auto& [object, type] : known) {
    if (object == dtype.ptr()) return type;
  }
  if (nb::cast<bool>(dtype.attr("hasobject"))) {
    throw TypeError(concat(name, " holds Python objects, which cannot be sent"));
  }
  if (!nb::cast<bool>(dtype.attr("isnative"))) {
    throw TypeError(concat(name, " is not in this machine's byte order"));
  }
  const ItemType type{internal::dtype_named(nb::cast<std::string>(dtype.attr("name"))),
                      static_cast<std::uint32_t>(internal::hash_text(text_of(dtype))),
                      nb::cast<std::size_t>(dtype.attr("itemsize"))};
  if (known.size() < kMostRemembered) known.emplace_back(dtype.inc_ref().ptr(), type);
  return type;
}

Array view_numpy(nb::handle object, const char* name) {
  const auto& array = *reinterpret_cast<const NumpyArray*>(object.ptr());
  return make_array(array.data, (array.flags & NumpyArray::kWritable) != 0,
                    numpy_item_type(array.dtype, name), array.ndim, [&](int dim) {
                      return Array::Axis{array.shape[dim], array.strides[dim]};
                    });
}

// A mask, a unit or an arithmetic of its own would be lost on the way.
void require_plain_values(nb::handle array, const char* name) {
  const nb::handle masking = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy.ma");
  const bool masked = masking && has_attribute(masking, "MaskedArray") &&
                      is_instance(array, masking.attr("MaskedArray"));
  if (!masked && !overrides(array.type(), ndarray_type(), "__array_ufunc__")) return;
  throw TypeError(concat(name, " is a ", name_of_type(array),
                         ", whose values are not simply its memory; pass a plain array"));
}

/// `owner` becomes what keeps the memory alive.
Array view_of(nb::handle object, Use use, const char* name, nb::object& owner) {
  owner = nb::borrow(object);
  if (is_numpy_array(object)) {
    if (!object.type().is(ndarray_type())) require_plain_values(object, name);
    return view_numpy(object, name);
  }
  if (is_tensor(object)) {
    return use == Use::fill ? view_tensor_memory(object, name) : view_tensor(object, name, owner);
  }
  if (use == Use::read && is_numpy_scalar(object)) {
    owner = object.attr("__array__")();
    return view_numpy(owner, name);
  }
  if (!has_attribute(object, "__dlpack__")) {
    throw TypeError(concat(name, " must be a NumPy array, a torch tensor or a DLPack array, not ",
                           name_of_type(object)));
  }
  const Exported exported = export_dlpack(object, name);
  owner = exported.capsule;
  return view_dlpack(*exported.tensor, use != Use::read && exported.writable, name);
}

/// The from_dlpack of the library of an array that is neither NumPy's nor torch's. DLPack has no
/// way to find one, so an array that names no namespace gets NumPy's.
nb::object importer_for(nb::handle model, DType dtype) {
  const nb::object numpy = nb::module_::import_("numpy");
  const nb::object library =
      has_attribute(model, "__array_namespace__") ? model.attr("__array_namespace__")() : numpy;
  const std::string name(internal::name_of(dtype));
  if (library.is(numpy) && dtype != DType::boolean && !has_attribute(numpy, name.c_str())) {
    throw TypeError(concat("the result for a ", name_of_type(model),
                           " would be a NumPy array, which cannot import ", name,
                           "; pass out, or an array of torch, JAX or ml_dtypes"));
  }
  return library.attr("from_dlpack");
}

}  // namespace

Array BufferRefs::borrow(nb::handle object, Use use, const char* name) {
  BufferRef& ref = refs_.emplace_back();
  Array array = view_of(object, use, name, ref.owner);
  if (array.data() == nullptr && array.count() != 0) {
    throw std::invalid_argument(concat(name, " has no memory"));
  }
  if (use != Use::read) ref.written = internal::Region(array).bounds();
  return array;
}

void BufferRefs::hold_storages() {
  // `tensor.data = ...` would free the memory of a tensor that is held.
  for (BufferRef& ref : refs_) {
    if (is_tensor(ref.owner)) ref.owner = storage_of(ref.owner);
  }
  pending_ = PendingRefs(std::move(refs_));
}

std::optional<Bounds> checked_memory(nb::handle object, const char* name) try {
  if (is_numpy_array(object)) return internal::Region(view_numpy(object, name)).bounds();
  if (!borrows_host_memory || !is_tensor(object) || !object.attr("is_cpu").is(Py_True)) return {};
  nb::object owner;
  return internal::Region(view_tensor(object, name, owner)).bounds();
} catch (const TypeError&) {
  return {};
}

NewArray allocate_like(nb::handle model, const Array& view,
                       const std::vector<std::int64_t>& shape) {
  static nb::handle empty;
  if (!empty) empty = numpy_attribute("empty");
  // This takes little more than half the time of new_empty.
  if (model.type().is(loaded_torch().tensor_type) && view.contiguous() &&
      std::ranges::equal(view.axes(), shape, {}, &Array::Axis::extent)) {
    return {loaded_torch().empty_like(model)};
  }
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  if (is_numpy_array(model) || is_numpy_scalar(model)) return {empty(extents, model.attr("dtype"))};
  if (is_tensor(model)) return {model.attr("new_empty")(extents)};

  nb::object from_dlpack = importer_for(model, view.dtype());
  const Exported exported = export_dlpack(model, "x");
  return {allocate_dlpack(exported.tensor->dtype, view.item_size(), shape), std::move(from_dlpack)};
}

ArrayKind::ArrayKind(nb::handle model, DType dtype) {
  if (is_numpy_array(model)) {
    numpy_dtype_ = model.attr("dtype");
  } else if (is_tensor(model)) {
    // The public torch.from_dlpack only adds microseconds of Python to this.
    from_dlpack_ = loaded_torch().module.attr("_C").attr("_from_dlpack");
    takes_capsule_ = true;
  } else {
    from_dlpack_ = importer_for(model, dtype);
  }
}

nb::object ArrayKind::adopt(std::shared_ptr<void> memory, DType dtype,
                            const std::vector<std::size_t>& shape) const {
  using Code = nb::dlpack::dtype_code;
  // NumPy takes bfloat16 only as a view of another dtype.
  const bool viewed = numpy_dtype_ && dtype == DType::bfloat16;
  Code code = dtype == DType::bfloat16 ? Code::Bfloat : Code::Float;
  if (dtype == DType::int64 || dtype == DType::int8) code = Code::Int;
  if (dtype == DType::uint8 || viewed) code = Code::UInt;
  const nb::dlpack::dtype type{static_cast<std::uint8_t>(code),
                               static_cast<std::uint8_t>(8 * internal::item_size(dtype)), 1};
  static std::max_align_t nothing;
  void* data = memory.get() != nullptr ? memory.get() : &nothing;
  const nb::capsule owner(
      new std::shared_ptr<void>(std::move(memory)),
      [](void* call_state) noexcept { delete static_cast<std::shared_ptr<void>*>(call_state); });
  if (numpy_dtype_) {
    const nb::object array =
        nb::cast(nb::ndarray<nb::numpy>(data, shape.size(), shape.data(), owner, nullptr, type));
    return viewed ? array.attr("view")(numpy_dtype_) : array;
  }
  return from_dlpack_(
      takes_capsule_ ? nb::cast(nb::ndarray<>(data, shape.size(), shape.data(), owner, nullptr,
                                              type, nb::device::cpu::value))
                     : nb::cast(nb::ndarray<nb::array_api>(data, shape.size(), shape.data(), owner,
                                                           nullptr, type, nb::device::cpu::value)));
}

std::vector<std::int64_t> shape_of(const Array& array) {
  std::vector<std::int64_t> shape;
  shape.reserve(array.axes().size());
  for (const Array::Axis& axis : array.axes()) shape.push_back(axis.extent);
  return shape;
}

}  // namespace closeranks::python
