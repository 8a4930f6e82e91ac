#include "calls/arguments.hpp"

#include <nanobind/stl/string_view.h>

#include <stdexcept>
#include <utility>

#include "api/internal.hpp"
#include "arrays/arrays.hpp"
#include "closeranks/errors.hpp"
#include "support/objects.hpp"

namespace closeranks::python {
namespace {

using internal::concat;

/// Replaces the error with which a conversion has failed, but not one from a signal's handler.
[[noreturn]] void throw_wrong_type(const char* name, const char* wanted, nb::handle object) {
  const auto failed_with = [](PyObject* type) { return PyErr_ExceptionMatches(type) != 0; };
  if (PyErr_Occurred() != nullptr && !failed_with(PyExc_TypeError) &&
      !failed_with(PyExc_ValueError) && !failed_with(PyExc_RuntimeError) &&
      !failed_with(PyExc_OverflowError)) {
    throw nb::python_error();
  }
  PyErr_Clear();
  throw TypeError(concat(name, " must be ", wanted, ", not ", name_of_type(object)));
}

/// Waits until an argument that is an array has the values of the call's turn.
void await_values(nb::handle object, const char* name) {
  PyObject* const plain = object.ptr();
  if (PyLong_Check(plain) || PyFloat_CheckExact(plain)) return;
  if (const std::optional<Bounds> memory = checked_memory(object, name)) await_writers(*memory);
}

/// For the names of ops and formats, which must not cost an allocation.
template <class LookUp>
auto look_up_name(nb::handle object, const char* name, const char* wanted, LookUp&& look_up) {
  std::string_view text;
  return nb::try_cast(object, text) ? look_up(text) : look_up(to_text(object, name, wanted));
}

}  // namespace

double to_number(nb::handle object, const char* name, const char* wanted) {
  await_values(object, name);
  const double number = PyFloat_AsDouble(object.ptr());
  if (number == -1.0 && PyErr_Occurred() != nullptr) throw_wrong_type(name, wanted, object);
  return number;
}

std::string to_text(nb::handle object, const char* name, const char* wanted) {
  if (!nb::isinstance<nb::str>(object)) throw_wrong_type(name, wanted, object);
  return text_of(checked(PyUnicode_FromObject(object.ptr())));
}

std::int64_t to_integer(nb::handle object, const char* name) {
  await_values(object, name);
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (overflow != 0) throw std::invalid_argument(concat(name, " does not fit in 64 bits"));
  if (number == -1 && PyErr_Occurred() != nullptr) throw_wrong_type(name, "an integer", object);
  return number;
}

int to_int(nb::handle object, const char* name) {
  const std::int64_t number = to_integer(object, name);
  if (!std::in_range<int>(number)) {
    throw std::invalid_argument(concat(name, " is ", number, ", which is out of range"));
  }
  return static_cast<int>(number);
}

bool to_flag(nb::handle object, const char* name) {
  await_values(object, name);
  const int truth = nb::isinstance<nb::str>(object) ? -1 : PyObject_IsTrue(object.ptr());
  if (truth < 0) throw_wrong_type(name, "true or false", object);
  return truth != 0;
}

nb::tuple to_items(nb::handle object, const char* name, std::size_t most,
                   const std::function<std::string(const std::string&)>& too_many) {
  constexpr const char* kWanted = "a list of integers";
  Py_ssize_t length = PyObject_Size(object.ptr());
  if (length < 0 && PyErr_ExceptionMatches(PyExc_TypeError) != 0) {  // An iterator has no length.
    PyErr_Clear();
    length = 0;
  }
  if (length < 0 && PyErr_ExceptionMatches(PyExc_OverflowError) != 0) {
    PyErr_Clear();
    throw std::invalid_argument(too_many(concat("more than ", most)));
  }
  if (length < 0) throw_wrong_type(name, kWanted, object);
  if (std::cmp_greater(length, most)) throw std::invalid_argument(too_many(concat(length)));

  if (PyList_CheckExact(object.ptr()) || PyTuple_CheckExact(object.ptr())) return nb::tuple(object);
  await_values(object, name);
  // The elements of an array are slow to get one by one.
  if (has_attribute(object, "tolist") && has_attribute(object, "ndim") &&
      object.attr("ndim").equal(nb::int_(1))) {
    return nb::tuple(object.attr("tolist")());
  }
  const nb::object iterator = nb::steal(PyObject_GetIter(object.ptr()));
  if (!iterator) throw_wrong_type(name, kWanted, object);
  nb::list items;
  while (const nb::object item = nb::steal(PyIter_Next(iterator.ptr()))) {
    if (items.size() == most) throw std::invalid_argument(too_many(concat("more than ", most)));
    items.append(item);
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::tuple(nb::handle(items));
}

std::vector<int> to_ints(nb::handle object, const char* name) {
  constexpr std::size_t kMostEntries = 1 << 17;
  std::vector<int> numbers;
  if (object.is_none()) return numbers;
  const nb::tuple items = to_items(object, name, kMostEntries, [&](const std::string& count) {
    return concat(name, " has ", count, " entries, but may have at most ", kMostEntries);
  });
  const std::string each = std::string("each entry of ") + name;
  numbers.reserve(items.size());
  for (const nb::handle item : items) numbers.push_back(to_int(item, each.c_str()));
  return numbers;
}

std::vector<std::int64_t> to_splits(nb::handle object, int size, const char* name) {
  std::vector<std::int64_t> splits;
  if (object.is_none()) return splits;
  const nb::tuple items = to_items(object, name, size, [size](const std::string& count) {
    return concat("got ", count, " splits for ", size, " ranks");
  });
  splits.reserve(items.size());
  for (const nb::handle item : items) splits.push_back(to_integer(item, "each split"));
  internal::validate_splits(splits, size);
  return splits;
}

std::optional<Seconds> to_timeout(nb::handle object) {
  if (object.is_none()) return std::nullopt;
  static const nb::handle total_seconds = PyUnicode_InternFromString("total_seconds");
  const bool is_number = PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr());
  if (!is_number && has_attribute(object, "__len__") && has_attribute(object, "dtype") &&
      text_of(nb::str(object.attr("dtype"))).find("int") != std::string::npos) {
    throw TypeError(
        "timeout is an array of integers, as Ascend's time_out in microseconds is; pass a number "
        "of seconds, such as time_out.item() / 1e6");
  }
  const nb::object seconds = !is_number && has_attribute(object, "total_seconds")
                                 ? call_method(object, total_seconds)
                                 : nb::borrow(object);
  const Seconds timeout(to_number(seconds, "timeout", "a number of seconds"));
  internal::validate_timeout(timeout);
  return timeout;
}

Reduction to_reduction(nb::handle op, nb::handle factor) {
  const Op chosen = look_up_name(op, "op", "a string such as 'sum'", internal::op_named);
  if ((chosen == Op::premul_sum) == factor.is_none()) {
    throw std::invalid_argument("op='premul_sum' needs a factor, and no other op takes one");
  }
  return {chosen, factor.is_none() ? 1.0 : to_number(factor, "factor", "a real number")};
}

Wire to_wire(nb::handle name) {
  if (name.is_none()) return Wire::none;
  return look_up_name(name, "wire", "a string such as 'e4m3'", internal::wire_named);
}

Mode to_mode(nb::handle async_op) {
  const int truth = PyObject_IsTrue(async_op.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0 ? Mode::async : Mode::blocking;
}

}  // namespace closeranks::python
