#include "arguments.hpp"

#include <nanobind/stl/string_view.h>

#include <stdexcept>
#include <utility>

#include "base/dtype.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/validate.hpp"

namespace closeranks::python {
namespace {

using internal::concat;

[[noreturn]] void throw_wrong_type(const char* name, const char* wanted, nb::handle object) {
  PyErr_Clear();
  throw TypeError(concat(name, " must be ", wanted, ", not ", nb::inst_name(object).c_str()));
}

double to_number(nb::handle object, const char* name, const char* wanted) {
  const double number = PyFloat_AsDouble(object.ptr());
  if (number == -1.0 && PyErr_Occurred() != nullptr) throw_wrong_type(name, wanted, object);
  return number;
}

}  // namespace

std::int64_t to_integer(nb::handle object, const char* name) {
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
  const int truth = nb::isinstance<nb::str>(object) ? -1 : PyObject_IsTrue(object.ptr());
  if (truth < 0) throw_wrong_type(name, "true or false", object);
  return truth != 0;
}

std::vector<int> to_ints(nb::handle object, const char* name) {
  std::vector<int> numbers;
  if (object.is_none()) return numbers;
  // The elements of an array are slow to get one by one.
  const nb::object items =
      nb::hasattr(object, "tolist") ? object.attr("tolist")() : nb::borrow(object);
  if (!nb::isinstance<nb::iterable>(items)) throw_wrong_type(name, "a list of integers", object);
  const std::string each = std::string("each entry of ") + name;
  for (const nb::handle item : items) numbers.push_back(to_int(item, each.c_str()));
  return numbers;
}

std::vector<std::int64_t> to_splits(nb::handle object, int size, const char* name) {
  std::vector<std::int64_t> splits;
  if (object.is_none()) return splits;
  if (!nb::isinstance<nb::iterable>(object)) throw_wrong_type(name, "a list of integers", object);
  for (const nb::handle item : object) splits.push_back(to_integer(item, "each split"));
  internal::validate_splits(splits, size);
  return splits;
}

std::optional<Seconds> to_timeout(nb::handle object) {
  if (object.is_none()) return std::nullopt;
  static const nb::handle total_seconds = PyUnicode_InternFromString("total_seconds");
  const nb::object seconds =
      nb::hasattr(object, total_seconds) ? object.attr(total_seconds)() : nb::borrow(object);
  const Seconds timeout(to_number(seconds, "timeout", "a number of seconds"));
  internal::validate_timeout(timeout);
  return timeout;
}

Reduction to_reduction(nb::handle op, nb::handle factor) {
  std::string_view name;
  if (!nb::try_cast(op, name)) throw_wrong_type("op", "a string such as 'sum'", op);
  const Op chosen = internal::op_named(name);
  if ((chosen == Op::premul_sum) == factor.is_none()) {
    throw std::invalid_argument("op='premul_sum' needs a factor, and no other op takes one");
  }
  return {chosen, factor.is_none() ? 1.0 : to_number(factor, "factor", "a real number")};
}

Wire to_wire(nb::handle name) {
  if (name.is_none()) return Wire::none;
  std::string_view text;
  if (!nb::try_cast(name, text)) throw_wrong_type("wire", "a string such as 'e4m3'", name);
  return internal::wire_named(text);
}

Mode to_mode(nb::handle async_op) {
  const int truth = PyObject_IsTrue(async_op.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0 ? Mode::async : Mode::blocking;
}

}  // namespace closeranks::python
