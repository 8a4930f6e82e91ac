// Methods of the torch ProcessGroup that take the common calls without running any Python. On a
// small call, each line of Python would cost about as much as the exchange.

#include <exception>
#include <optional>
#include <vector>

#include "calls/arguments.hpp"
#include "calls/py_communicator.hpp"
#include "calls/work.hpp"
#include "torch/operands.hpp"

namespace closeranks::python {
namespace {

using internal::Call;
using internal::Collective;
using nb::handle;

struct AttributeNames {
  handle async_op = PyUnicode_InternFromString("asyncOp");
  handle reduce_op = PyUnicode_InternFromString("reduceOp");
  handle root_rank = PyUnicode_InternFromString("rootRank");
  handle timeout = PyUnicode_InternFromString("timeout");
  handle config = PyUnicode_InternFromString("config");
  handle hooked = PyUnicode_InternFromString("_hooked");
  handle backend = PyUnicode_InternFromString("_backend");
  handle communicator = PyUnicode_InternFromString("communicator");
  handle calls_made = PyUnicode_InternFromString("calls_made");
  handle work_of = PyUnicode_InternFromString("_work_of");
};

nb::object attribute(handle object, handle name) { return nb::getattr(object, name); }

bool any_says_yes(const nb::tuple& questions) {
  bool yes = false;
  for (const handle ask : questions) yes = yes || to_flag(ask(), "the answer");
  return yes;
}

bool all_plain(handle operand) {
  if (!PyList_CheckExact(operand.ptr())) return is_plain_tensor(operand);
  bool plain = true;
  for (const handle each : nb::borrow<nb::list>(operand)) plain = plain && all_plain(each);
  return plain;
}

/// The arguments are the outputs, the inputs unless it works in place, the splits of both if it has
/// any, and the options. _native.pyi describes the members.
struct GroupMethod {
  nb::object operator()(handle group, const nb::args& args, const nb::kwargs& keywords) const {
    if (keywords.empty()) {
      if (std::optional<nb::object> result = run_if_common(group, args)) return *std::move(result);
    }
    return general(group, *args, **keywords);
  }

  std::optional<nb::object> run_if_common(handle group, const nb::args& args) const {
    if (args.size() != count || !args[count - 1].type().is(options_type)) return std::nullopt;
    const bool by_torch = PyEval_GetGlobals() == torch_globals.ptr();
    if (!by_torch && !none_for_all) return std::nullopt;
    // torch's own functions leave the timeout unset, and reading it is slow.
    if (!by_torch && !attribute(args[count - 1], names.timeout).equal(no_timeout))
      return std::nullopt;
    if (has_config && !attribute(args[count - 1], names.config).is_none()) return std::nullopt;
    const Mode mode = to_mode(attribute(args[count - 1], names.async_op));
    if (mode == Mode::async && (!by_torch || any_says_yes(async_watchers))) return std::nullopt;
    if (attribute(group, names.hooked).is(Py_True) || any_says_yes(watchers)) return std::nullopt;

    const nb::object backend = attribute(group, names.backend);
    const nb::object communicator = attribute(backend, names.communicator);
    const CommHandle& comm = nb::cast<PyCommunicator&>(communicator).core;
    follow_jitted_calls(comm);
    Call call{collective};
    std::vector<Call> several;
    CallState call_state;
    if (!prepare(comm, args, mode, call, several, call_state.refs)) return std::nullopt;
    Work work = without_gil([&] {
      return several.empty() ? comm.run_aliased(std::move(call), mode)
                             : comm.run_batch(std::move(several), mode);
    });
    nb::object result = result_or_work(std::move(work), std::move(call_state), mode);
    if (mode == Mode::async) return attribute(backend, names.work_of)(result, args[0]);
    nb::setattr(backend, names.calls_made, attribute(backend, names.calls_made) + nb::int_(1));
    return result;
  }

  /// False for bad or unusual arguments. The Python method then rejects bad ones in their turn.
  bool prepare(const CommHandle& comm, const nb::args& args, Mode mode, Call& call,
               std::vector<Call>& several, BufferRefs& refs) const try {
    const handle output = args[0];
    const handle input = args[count == 2 ? 0 : 1];
    if (!all_plain(output) || (!input.is(output) && !all_plain(input))) return false;
    if (PyList_Check(output.ptr()) && nb::len(output) == 0) return false;
    if (listed && !(PyList_Check(input.ptr()) && PyList_Check(output.ptr()))) return false;
    read_options(args[count - 1], call);
    if (count == kWithSplits) {
      borrow_operands(call, refs, input, output, args[3], args[2], comm.size());
    } else if (!listed) {
      borrow_operands(call, refs, input, output);
    } else if (nb::len(input) == 1 && nb::len(output) == 1) {
      borrow_operands(call, refs, PyList_GetItem(input.ptr(), 0), PyList_GetItem(output.ptr(), 0));
    } else if (!coalesced) {
      return false;
    } else {
      several = borrow_pairs(call, refs, nb::borrow<nb::list>(input), nb::borrow<nb::list>(output));
    }
    if (mode == Mode::async) refs.hold_storages();
    return true;
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_Exception)) return false;
    reject_current(comm, collective, mode);
    throw;
  } catch (const std::exception&) {
    return false;
  }

  void read_options(handle options, Call& call) const {
    if (call.traits().root_side != internal::RootSide::neither)
      call.root = to_int(attribute(options, names.root_rank), "the root");
    if (!call.traits().reduces || attribute(options, names.reduce_op).equal(sum)) return;
    const nb::object reduction = reduction_of(options);
    call.reduction = to_reduction(reduction[0], reduction[1]);
  }

  static constexpr std::size_t kWithSplits = 5;

  nb::callable general;
  std::size_t count;
  nb::object options_type;
  Collective collective;
  bool listed;
  bool coalesced;
  bool none_for_all;
  nb::dict torch_globals;
  nb::tuple watchers;
  nb::tuple async_watchers;
  nb::object sum;
  nb::callable reduction_of;
  AttributeNames names;
  bool has_config = nb::hasattr(options_type, names.config);
  nb::object no_timeout = attribute(options_type(), names.timeout);
};

nb::object group_method(const char* name, const nb::callable& general, std::size_t count,
                        const nb::object& options_type, Collective collective, bool listed,
                        bool coalesced, bool none_for_all, const nb::dict& torch_globals,
                        const nb::tuple& watchers, const nb::tuple& async_watchers,
                        const nb::object& sum, const nb::callable& reduction_of) {
  return nb::cpp_function(
      GroupMethod{general, count, options_type, collective, listed, coalesced, none_for_all,
                  torch_globals, watchers, async_watchers, sum, reduction_of},
      nb::name(name), nb::is_method());
}

}  // namespace

void bind_torch_methods(nb::module_& module) {
  using nb::arg;
  module.def("group_method", group_method, arg("name"), arg("general"), arg("count"),
             arg("options_type"), arg("collective"), arg("listed"), arg("coalesced"),
             arg("none_for_all"), arg("torch_globals"), arg("watchers"), arg("async_watchers"),
             arg("sum"), arg("reduction_of"));
}

}  // namespace closeranks::python
