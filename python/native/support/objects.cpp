#include "support/objects.hpp"

namespace closeranks::python {

bool has_attribute(nb::handle object, const char* name) {
  if (nb::steal(PyObject_GetAttrString(object.ptr(), name))) return true;
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return false;
}

std::string text_of(nb::handle object) {
  const auto bytes = nb::borrow<nb::bytes>(
      checked(PyUnicode_AsEncodedString(nb::str(object).ptr(), "utf-8", "backslashreplace")));
  return {bytes.c_str(), bytes.size()};
}

std::string name_of_type(nb::handle object) { return text_of(object.type().attr("__name__")); }

std::string reason_of(nb::handle exception) {
  try {
    const std::string text = text_of(exception);
    return text.empty() ? name_of_type(exception) : text.substr(0, text.find('\0'));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return name_of_type(exception);
  }
}

nb::object to_str(std::string_view text) {
  return checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

bool overrides(nb::handle type, nb::handle base, const char* name) {
  return !nb::getattr(type, name).is(nb::getattr(base, name));
}

}  // namespace closeranks::python
