#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

// What nanobind's own forms get wrong: they swallow KeyboardInterrupt, or give a null pointer for
// text that is not valid Unicode.
namespace closeranks::python {

namespace nb = nanobind;

bool has_attribute(nb::handle object, const char* name);

std::string name_of_type(nb::handle object);

/// str(object) as UTF-8, with lone surrogates escaped.
std::string text_of(nb::handle object);
/// An exception's message up to any NUL, or its type's name if its __str__ fails.
std::string reason_of(nb::handle exception);
/// Bytes that are not UTF-8 are escaped: a path need not be, and a long message may have been cut.
nb::object to_str(std::string_view text);

/// Takes the result of a function of Python's C API, and throws its error if there is none.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call_method(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodObjArgs(object.ptr(), name.ptr(), nullptr));
}

inline bool is_instance(nb::handle object, nb::handle type) {
  return type && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

/// Whether a subclass has an attribute of its own in place of that of `base`.
bool overrides(nb::handle type, nb::handle base, const char* name);

}  // namespace closeranks::python
