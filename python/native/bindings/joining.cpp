#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "closeranks/errors.hpp"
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
  return parent != nullptr ? parent->core.impl().get() : nullptr;
}

PyCommunicator join_job(nb::handle timeout, nb::handle elastic) {
  const Options options = to_options(timeout, elastic);
  return {without_gil([&] { return internal::join_job(options); })};
}

/// Copies what a Python all_gather returned: an entry for each rank, or all of them end to end.
void copy_gathered(nb::handle result, std::size_t length, std::span<std::byte> all) {
  const std::size_t size = all.size() / length;
  const auto copy = [](nb::handle entry, const std::string& name, std::span<std::byte> into) {
    if (PyObject_CheckBuffer(entry.ptr()) == 0) {
      throw TypeError(internal::concat(name, " is ", name_of_type(entry), ", not bytes"));
    }
    const nb::bytes bytes(entry);
    if (bytes.size() != into.size()) {
      throw std::invalid_argument(
          internal::concat(name, " has ", bytes.size(), " bytes, not ", into.size()));
    }
    std::memcpy(into.data(), bytes.data(), into.size());
  };
  const char* name = "the result of all_gather";
  if (PyObject_CheckBuffer(result.ptr()) != 0) return copy(result, name, all);
  if (!nb::isinstance<nb::iterable>(result)) {
    throw TypeError(internal::concat(name, " is ", name_of_type(result), ", not a list of bytes"));
  }
  std::size_t rank = 0;
  for (const nb::handle entry : result) {
    if (rank == size) {
      throw std::invalid_argument(internal::concat(name, " has more entries than size, ", size));
    }
    copy(entry, internal::concat("entry ", rank, " of ", name), all.subspan(rank * length, length));
    ++rank;
  }
  if (rank != size) {
    throw std::invalid_argument(internal::concat(name, " has ", rank, " of ", size, " entries"));
  }
}

PyCommunicator join_by_callback(nb::handle rank, nb::handle size, nb::handle all_gather,
                                nb::handle timeout, nb::handle elastic) {
  const Options options = to_options(timeout, elastic);
  const int own_rank = to_int(rank, "rank");
  const int ranks = to_int(size, "size");
  if (PyCallable_Check(all_gather.ptr()) == 0) throw TypeError("all_gather must be callable");
  const auto with_gil = [all_gather](std::span<const std::byte> mine, std::span<std::byte> all) {
    const nb::gil_scoped_acquire gil;
    copy_gathered(all_gather(nb::bytes(mine.data(), mine.size())), mine.size(), all);
  };
  return {
      without_gil([&] { return internal::join_by_callback(own_rank, ranks, with_gil, options); })};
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
  module.def("join_by_callback", join_by_callback, nb::arg("rank"), nb::arg("size"),
             nb::arg("all_gather"), timeout, elastic);
  module.def("join_through", join_through, nb::arg("store"), nb::arg("rank"), nb::arg("members"),
             timeout, elastic, parent);
  module.def("join_by_peer_infos", join_by_peer_infos, nb::arg("peer_infos"), nb::arg("members"),
             nb::arg("name"), timeout, elastic, parent);
  module.def("join_as_newcomer", join_as_newcomer, nb::arg("send_request"), timeout);
  nb::class_<internal::Services>(module, "Services").def(nb::init<>());
  module.def("own_peer_info", [] {
    const std::string info = internal::own_peer_info_text();
    return nb::bytes(info.data(), info.size());
  });
  module.def("join_requested", [] { return internal::read_settings().join; });
  module.def("replace_gloo_requested", [] { return internal::read_settings().replace_gloo; });
  module.def("note_gloo_replaced", internal::note_gloo_replaced);
  module.def("set_rendezvous_host", internal::set_rendezvous_host);
  module.def("rendezvous_host", internal::rendezvous_host);
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const auto isa : internal::supported_isas()) names.emplace_back(internal::name_of(isa));
    return names;
  });
}

}  // namespace closeranks::python
