#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "base/settings.hpp"
#include "bindings.hpp"
#include "communicator/forming.hpp"
#include "gil.hpp"

namespace closeranks::python {
namespace {

/// A framework's store, behind an object with set(key, bytes) and get(key) -> bytes | None.
class PythonStore final : public internal::Store {
 public:
  explicit PythonStore(nb::handle store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override {
    const nb::gil_scoped_acquire gil;
    store_.attr("set")(key, nb::bytes(value.data(), value.size()));
  }

  std::optional<std::string> get(const std::string& key) override {
    const nb::gil_scoped_acquire gil;
    const nb::object value = store_.attr("get")(key);
    if (value.is_none()) return std::nullopt;
    const auto bytes = nb::cast<nb::bytes>(value);
    return std::string(bytes.c_str(), bytes.size());
  }

  bool lost() const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(store_.attr("lost"));
  }

 private:
  nb::handle store_;
};

Seconds timeout_or_default(nb::handle timeout) {
  return to_timeout(timeout).value_or(Options().timeout);
}

PyCommunicator join_job(nb::handle timeout) {
  const Seconds limit = timeout_or_default(timeout);
  return {without_gil([&] { return internal::join_job(limit); })};
}

PyCommunicator join_through(nb::handle store, int rank, const std::vector<int>& members,
                            nb::handle timeout) {
  const Seconds limit = timeout_or_default(timeout);
  PythonStore adapter(store);
  return {without_gil([&] { return internal::join_through(adapter, rank, members, limit); })};
}

}  // namespace

void bind_joining(nb::module_& module) {
  module.def("join_job", join_job, nb::arg("timeout").none());
  module.def("join_through", join_through, nb::arg("store"), nb::arg("rank"), nb::arg("members"),
             nb::arg("timeout").none());
  module.def("replace_gloo_requested", [] { return internal::read_settings().replace_gloo; });
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const auto isa : internal::supported_isas()) names.emplace_back(internal::name_of(isa));
    return names;
  });
}

}  // namespace closeranks::python
