#include "arrays.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "base/dtype.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "devices.hpp"
#include "dlpack.hpp"

namespace closeranks::python {
namespace {

using internal::concat;
using internal::ItemType;
using Use = Loans::Use;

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

bool is_instance(nb::handle object, nb::handle type) {
  return type && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_numpy_array(nb::handle object) {
  static nb::handle type;
  if (!type) type = numpy_attribute("ndarray");
  return is_instance(object, type);
}

bool is_numpy_scalar(nb::handle object) {
  static nb::handle type;
  if (!type) type = numpy_attribute("generic");
  return is_instance(object, type);
}

struct Torch {
  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle empty_like;
  const DlpackExchange* exchange = nullptr;
};

/// Empty until the program has imported torch.
const Torch& loaded_torch() {
  static Torch torch;
  if (torch.tensor_type) return torch;
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!module || !nb::hasattr(module, "Tensor") || !nb::hasattr(module, "nn")) return torch;
  torch.parameter_type = nb::object(module.attr("nn").attr("Parameter")).release();
  torch.empty_like = nb::object(module.attr("empty_like")).release();
  torch.tensor_type = nb::object(module.attr("Tensor")).release();
  torch.exchange = find_exchange(torch.tensor_type);
  return torch;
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
                      static_cast<std::uint32_t>(internal::hash_text(nb::str(dtype).c_str())),
                      nb::cast<std::size_t>(dtype.attr("itemsize"))};
  if (known.size() < kMostRemembered) known.emplace_back(dtype.inc_ref().ptr(), type);
  return type;
}

template <class AxisAt>
Array make_array(void* data, bool writable, ItemType type, int ndim, AxisAt&& axis_at) {
  std::array<Array::Axis, 64> axes;
  if (ndim > std::ssize(axes)) throw std::invalid_argument("an array may have at most 64 dims");
  for (int dim = 0; dim < ndim; ++dim) axes[dim] = axis_at(dim);
  const std::span<const Array::Axis> used(axes.data(), ndim);
  Array array = writable ? Array(data, type.dtype, used, type.size)
                         : Array(static_cast<const void*>(data), type.dtype, used, type.size);
  if (type.dtype == DType::opaque) array = array.labelled(type.label);
  return array;
}

Array view_numpy(nb::handle object, const char* name) {
  const auto& array = *reinterpret_cast<const NumpyArray*>(object.ptr());
  return make_array(array.data, (array.flags & NumpyArray::kWritable) != 0,
                    numpy_item_type(array.dtype, name), array.ndim, [&](int dim) {
                      return Array::Axis{array.shape[dim], array.strides[dim]};
                    });
}

Array view_dlpack(const nb::dlpack::dltensor& tensor, bool writable, const char* name) {
  if (tensor.device.device_type != borrowable_device) {
    throw std::invalid_argument(concat(name, " is not in CPU memory"));
  }
  const int bits = tensor.dtype.bits * tensor.dtype.lanes;
  if (bits % 8 != 0) throw TypeError(concat(name, " has elements that are not whole bytes"));
  const ItemType type{dtype_from_dlpack(tensor.dtype),
                      static_cast<std::uint32_t>(tensor.dtype.code << 8 | tensor.dtype.bits),
                      static_cast<std::size_t>(bits / 8)};
  auto* data = static_cast<std::byte*>(tensor.data);
  return make_array(data == nullptr ? data : data + tensor.byte_offset, writable, type, tensor.ndim,
                    [&](int dim) {
                      return Array::Axis{tensor.shape[dim], stride_of(tensor, dim) * bits / 8};
                    });
}

bool call_is_true(nb::handle object, nb::handle method) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result).is(Py_True);
}

// torch's complex32 is opaque here.
bool may_be_complex(DType dtype) {
  return dtype == DType::complex64 || dtype == DType::complex128 || dtype == DType::opaque;
}

nb::dlpack::dltensor view_through(const DlpackExchange& exchange, nb::handle tensor,
                                  const char* name) {
  nb::dlpack::dltensor view;
  if (exchange.view(tensor.ptr(), &view) == 0) return view;
  const nb::python_error error;
  const std::string cause = nb::str(error.value()).c_str();
  throw TypeError(concat(name, " must be a dense CPU tensor: ", cause.substr(0, cause.find('\n'))));
}

}  // namespace

bool is_plain_tensor(nb::handle object) {
  const Torch& torch = loaded_torch();
  return object.type().is(torch.tensor_type) || object.type().is(torch.parameter_type);
}

Array Loans::borrow(nb::handle object, Use use, const char* name) {
  if (is_numpy_array(object)) return view_numpy(owners_.emplace_back(nb::borrow(object)), name);
  if (is_instance(object, loaded_torch().tensor_type)) return borrow_tensor(object, use, name);
  if (use == Use::read && is_numpy_scalar(object)) {
    return view_numpy(owners_.emplace_back(object.attr("__array__")()), name);
  }
  if (nb::hasattr(object, "__dlpack__")) return borrow_through_dlpack(object, use, name);
  throw TypeError(concat(name, " must be a NumPy array, a torch tensor or a DLPack array, not ",
                         nb::inst_name(object).c_str()));
}

void Loans::hold_storages() {
  static const nb::handle untyped_storage = PyUnicode_InternFromString("untyped_storage");
  const nb::handle tensor_type = loaded_torch().tensor_type;
  for (std::size_t index = 0, borrowed = owners_.size(); index < borrowed; ++index) {
    if (!is_instance(owners_[index], tensor_type)) continue;
    nb::object storage = owners_[index].attr(untyped_storage)();
    owners_.push_back(std::move(storage));
  }
}

Array Loans::borrow_tensor(nb::handle tensor, Use use, const char* name) {
  static const nb::handle is_conj = PyUnicode_InternFromString("is_conj");
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  const DlpackExchange* exchange = loaded_torch().exchange;
  const bool negated = call_is_true(tensor, is_neg);
  Array array;
  if (!negated && exchange != nullptr) {
    array = view_dlpack(view_through(*exchange, tensor, name), true, name);
    owners_.push_back(nb::borrow(tensor));
    // Only complex numbers have conjugates, and asking is slow.
    if (!may_be_complex(array.dtype())) return array;
  }
  // Such a view's values are not the ones in its memory.
  if (negated || call_is_true(tensor, is_conj)) {
    if (use == Use::read) {
      return borrow_tensor(tensor.attr("resolve_conj")().attr("resolve_neg")(), use, name);
    }
    throw std::invalid_argument(concat(name, " is a conjugated or negated view; pass a copy"));
  }
  return exchange != nullptr ? array : borrow_through_dlpack(tensor.attr("detach")(), use, name);
}

Array Loans::borrow_through_dlpack(nb::handle object, Use use, const char* name) {
  const Exported exported = export_dlpack(object, name);
  owners_.push_back(exported.capsule);
  return view_dlpack(*exported.tensor, use == Use::write && exported.writable, name);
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
  if (is_instance(model, loaded_torch().tensor_type)) return {model.attr("new_empty")(extents)};

  const nb::object library = nb::hasattr(model, "__array_namespace__")
                                 ? model.attr("__array_namespace__")()
                                 : nb::module_::import_("numpy");
  const Exported exported = export_dlpack(model, "x");
  return {allocate_dlpack(exported.tensor->dtype, view.item_size(), shape),
          library.attr("from_dlpack")};
}

ArrayKind::ArrayKind(nb::handle model) {
  if (is_numpy_array(model)) {
    numpy_dtype_ = model.attr("dtype");
  } else if (is_instance(model, loaded_torch().tensor_type)) {
    // The public torch.from_dlpack only adds microseconds of Python to this.
    from_dlpack_ = nb::module_::import_("torch._C").attr("_from_dlpack");
    takes_capsule_ = true;
  } else {
    from_dlpack_ = (nb::hasattr(model, "__array_namespace__") ? model.attr("__array_namespace__")()
                                                              : nb::module_::import_("numpy"))
                       .attr("from_dlpack");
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
  const nb::capsule owner(new std::shared_ptr<void>(std::move(memory)), [](void* held) noexcept {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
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
