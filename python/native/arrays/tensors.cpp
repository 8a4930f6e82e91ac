#include "arrays/tensors.hpp"

#include <complex>
#include <stdexcept>
#include <string>

#include "arrays/make_array.hpp"
#include "closeranks/errors.hpp"
#include "support/objects.hpp"

namespace closeranks::python {
namespace {

using internal::concat;

struct TensorMethods {
  nb::handle is_conj = PyUnicode_InternFromString("is_conj");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  nb::handle storage_offset = PyUnicode_InternFromString("storage_offset");
  nb::handle untyped_storage = PyUnicode_InternFromString("untyped_storage");
};

const TensorMethods& tensor_methods() {
  static const TensorMethods methods;
  return methods;
}

bool answers_true(nb::handle tensor, nb::handle method) {
  return call_method(tensor, method).is(Py_True);
}

// Such a subclass says for itself what its values are. Once torch has asked it, and it has passed
// the call on as it is, torch excludes the Python key.
void require_no_own_dispatch(nb::handle tensor, const char* name) {
  const Torch& torch = loaded_torch();
  if (!overrides(tensor.type(), torch.tensor_type, "__torch_dispatch__")) return;
  const nb::object core = torch.module.attr("_C");
  const nb::object key = core.attr("DispatchKey").attr("Python");
  if (core.attr("_dispatch_tls_is_dispatch_key_excluded")(key).is(Py_True)) return;
  throw TypeError(concat(name, " is a ", name_of_type(tensor),
                         ", whose values are not simply its memory; pass a plain tensor"));
}

/// Autograd's zero tensors have no memory.
Array zeros_like(const Array& array) {
  static std::complex<double> zero;
  return make_array(&zero, false, internal::ItemType::of(array),
                    static_cast<int>(array.axes().size()), [&](int dim) {
                      return Array::Axis{array.axes()[dim].extent, 0};
                    });
}

std::uint16_t flipped_signs(nb::handle tensor, const Array& array, const char* name) {
  const DType dtype = array.dtype();
  // Only complex numbers have conjugates, and asking is slow. torch's complex32 is opaque here.
  const bool may_be_complex =
      dtype == DType::complex64 || dtype == DType::complex128 || dtype == DType::opaque;
  const bool conjugated = may_be_complex && answers_true(tensor, tensor_methods().is_conj);
  const bool negated = answers_true(tensor, tensor_methods().is_neg);
  if (!conjugated && !negated) return 0;
  const unsigned last = 1U << (array.item_size() - 1);
  if (tensor.attr("is_complex")().is(Py_True)) {
    const unsigned last_of_real = 1U << (array.item_size() / 2 - 1);
    return (negated ? last_of_real : 0) | (negated != conjugated ? last : 0);
  }
  if (array.item_size() > 1 && tensor.attr("is_floating_point")().is(Py_True)) return last;
  throw TypeError(concat(name, " is a negated view of ", text_of(tensor.attr("dtype")),
                         "; pass its resolve_neg()"));
}

}  // namespace

// What this caches is never released, since that would happen after Python has gone.
const Torch& loaded_torch() {
  static Torch torch;
  if (torch.tensor_type) return torch;
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!module || !has_attribute(module, "Tensor") || !has_attribute(module, "nn")) return torch;
  const auto keep = [](nb::object object) { return object.release(); };
  torch = {module.inc_ref(), keep(module.attr("Tensor")), keep(module.attr("nn").attr("Parameter")),
           keep(module.attr("empty_like")), find_exchange(module.attr("Tensor"))};
  return torch;
}

bool is_tensor(nb::handle object) { return is_instance(object, loaded_torch().tensor_type); }

bool is_plain_tensor(nb::handle object) {
  const Torch& torch = loaded_torch();
  return object.type().is(torch.tensor_type) || object.type().is(torch.parameter_type);
}

nb::object storage_of(nb::handle tensor) {
  return call_method(tensor, tensor_methods().untyped_storage);
}

Array view_tensor_memory(nb::handle tensor, const char* name) try {
  if (const DlpackExchange* exchange = loaded_torch().exchange) {
    nb::dlpack::dltensor view;
    if (exchange->view(tensor.ptr(), &view) != 0) throw nb::python_error();
    return view_dlpack(view, true, name);
  }
  // A torch from before the exchange table exports no conjugated view.
  nb::object alias = tensor.attr("detach")();
  if (answers_true(alias, tensor_methods().is_conj)) alias = alias.attr("conj")();
  return view_dlpack(*export_dlpack(alias, name).tensor, true, name);
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  const std::string cause = reason_of(error.value());
  throw TypeError(concat(name, " must be a dense CPU tensor: ", cause.substr(0, cause.find('\n'))));
}

Array view_tensor(nb::handle tensor, const char* name, nb::object& owner) {
  if (!is_plain_tensor(tensor)) require_no_own_dispatch(tensor, name);
  Array array = view_tensor_memory(tensor, name);
  if (array.count() == 0) return array;

  // A storage can be resized under its tensors, as FSDP does to free it.
  owner = storage_of(tensor);
  const auto stored = static_cast<std::intptr_t>(nb::len(owner));
  const auto skipped =
      nb::cast<std::intptr_t>(call_method(tensor, tensor_methods().storage_offset)) *
      static_cast<std::intptr_t>(array.item_size());
  const auto [first, last] = internal::Region(array).bounds();
  const std::intptr_t needed = skipped + (last - first);
  if (first == skipped && tensor.attr("_is_zerotensor")().is(Py_True)) return zeros_like(array);
  if (stored < needed) {
    throw std::invalid_argument(concat(name, " needs ", needed, " bytes, but its storage has ",
                                       stored, "; it has been freed or resized"));
  }
  if (first == skipped) throw TypeError(concat(name, " is a tensor with no memory of its own"));
  const std::uint16_t signs = flipped_signs(tensor, array, name);
  if (signs != 0) array = internal::Region::with_flipped_signs(std::move(array), signs);
  return array;
}

}  // namespace closeranks::python
