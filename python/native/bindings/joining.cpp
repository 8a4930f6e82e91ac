#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/settings.hpp"
#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "lifecycle/grow.hpp"
#include "lifecycle/init.hpp"
#include "support/gil.hpp"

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

Options to_options(nb::handle timeout, nb::handle elastic) {
  Options options{to_timeout(timeout).value_or(Options().timeout)};
  if (!elastic.is_none()) options.elastic = to_flag(elastic, "elastic");
  return options;
}

internal::CommunicatorImpl* impl_of(const PyCommunicator* parent) {
  return parent != nullptr ? parent->impl.get() : nullptr;
}

PyCommunicator join_job(nb::handle timeout, nb::handle elastic) {
  const Options options = to_options(timeout, elastic);
  return {without_gil([&] { return internal::join_job(options); })};
}

PyCommunicator join_through(nb::handle store, int rank, const std::vector<int>& members,
                            nb::handle timeout, nb::handle elastic, const PyCommunicator* parent) {
  const Options options = to_options(timeout, elastic);
  PythonStore adapter(store);
  return {without_gil(
      [&] { return internal::join_through(adapter, rank, members, options, impl_of(parent)); })};
}

PyCommunicator join_by_peer_infos(const std::vector<nb::bytes>& infos,
                                  const std::vector<int>& members, std::uint64_t name,
                                  nb::handle timeout, nb::handle elastic,
                                  const PyCommunicator* parent) {
  const Options options = to_options(timeout, elastic);
  std::vector<std::string> texts;
  texts.reserve(infos.size());
  for (const nb::bytes& info : infos) texts.emplace_back(info.c_str(), info.size());
  return {without_gil([&] {
    return internal::join_by_peer_infos(texts, members, name, options, impl_of(parent));
  })};
}

PyCommunicator join_as_newcomer(nb::handle send_request, nb::handle timeout) {
  const Options options = to_options(timeout, nb::none());
  const auto send_with_gil = [send_request](const std::string& info) {
    const nb::gil_scoped_acquire gil;
    send_request(nb::bytes(info.data(), info.size()));
  };
  return {without_gil(
      [&] { return internal::join_as_newcomer(send_with_gil, true, options.timeout); })};
}

}  // namespace

void bind_joining(nb::module_& module) {
  const auto timeout = nb::arg("timeout").none();
  const auto elastic = nb::arg("elastic").none() = nb::none();
  const auto parent = nb::arg("parent").none() = nb::none();
  module.def("join_job", join_job, timeout, elastic);
  module.def("join_through", join_through, nb::arg("store"), nb::arg("rank"), nb::arg("members"),
             timeout, elastic, parent);
  module.def("join_by_peer_infos", join_by_peer_infos, nb::arg("peer_infos"), nb::arg("members"),
             nb::arg("name"), timeout, elastic, parent);
  module.def("join_as_newcomer", join_as_newcomer, nb::arg("send_request"), timeout);
  module.def("own_peer_info", [] {
    const std::string info = internal::own_peer_info_text();
    return nb::bytes(info.data(), info.size());
  });
  module.def("join_requested", [] { return internal::read_settings().join; });
  module.def("replace_gloo_requested", [] { return internal::read_settings().replace_gloo; });
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const auto isa : internal::supported_isas()) names.emplace_back(internal::name_of(isa));
    return names;
  });
}

}  // namespace closeranks::python
