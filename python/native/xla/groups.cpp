#include <algorithm>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "calls/py_communicator.hpp"
#include "support/gil.hpp"
#include "xla/call_scope.hpp"
#include "xla/mpi/xla_calls.hpp"
#include "xla/signals.hpp"

namespace closeranks::python {

struct XlaGroup {
  /// Empty if the group failed to form, for this reason.
  CommHandle comm;
  std::string failure;
};

struct XlaTransfer {
  XlaGroup& group;
  Work work;
};

namespace {

using internal::Collective;
using internal::concat;

constexpr Seconds kWaitBeforeHint{30};
constexpr const char* kAllMustRun =
    "under --jax every process must take part in the first computation on each group of devices";

/// The text of the exception that is being handled.
std::string current_failure() {
  try {
    throw;
  } catch (const nb::python_error& error) {
    raise_later(error);
    return error.what();
  } catch (const std::exception& error) {
    return error.what();
  }
}

/// XLA drops the rest of a computation that fails, so this rank's later calls on any group could
/// meet the wrong calls of its peers. Hence one failure breaks all groups.
void break_all_groups(const CommHandle& comm, const std::string& failure) {
  try {
    comm.abort("failed in JAX: " + failure);
    comm.interrupt();
  } catch (const std::exception&) {
    // The group is closed, and so are the others.
  }
}

/// XLA's color is the group's first device, and its key this device's rank in the group.
struct XlaPlace {
  int color;
  int key;
};

std::vector<XlaPlace> gather_places(const CommHandle& world, const XlaPlace& mine) {
  std::vector<XlaPlace> places(world.size());
  const Work work = world.run({Collective::split, Array(&mine, 1), places}, Mode::async);
  try {
    if (!work.wait(kWaitBeforeHint)) {
      std::fprintf(stderr, "closeranks: rank %d is forming a group of devices: %s (%s)\n",
                   world.rank(), internal::still_waiting(work, kWaitBeforeHint).what(),
                   kAllMustRun);
    }
    work.wait();
  } catch (const Error& error) {
    throw Error(concat("cannot form a group of devices (", kAllMustRun, "): ", error.what()));
  }
  return places;
}

/// Ranks that came from different computations would form a group that none of them asked for.
void require_whole_groups(std::vector<XlaPlace> places) {
  std::ranges::sort(places, {}, [](XlaPlace place) { return std::pair(place.color, place.key); });
  int next_key = 0;
  for (std::size_t at = 0; at < places.size(); ++at) {
    if (at > 0 && places[at].color != places[at - 1].color) next_key = 0;
    if (places[at].key != next_key++)
      throw Error(concat("the processes ask for groups of devices that overlap: ", kAllMustRun));
  }
}

void skip_jax_shutdown_if_a_rank_died(const CommHandle& world) {
  for (int rank = 0; rank < world.size(); ++rank) {
    if (rank == world.rank() || !world.process_has_ended(rank)) continue;
    try {
      nb::module_::import_("closeranks._xla").attr("leave_without")(rank);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("closeranks._xla.leave_without");
    }
    return;
  }
}

class XlaGroups final : public XlaCalls {
 public:
  void start() noexcept override {
    if (world_.comm) return;
    try {
      const nb::object joined = nb::module_::import_("closeranks._xla").attr("join")();
      world_.comm = nb::cast<PyCommunicator&>(joined).core;
      services_.emplace();
    } catch (...) {
      world_.failure = current_failure();
    }
  }

  void finish() noexcept override {
    if (!world_.comm || world_.comm.inherited() || world_.comm.closed()) return;
    bool failing = true;
    try {
      failing = !nb::cast<bool>(nb::module_::import_("closeranks._xla").attr("wind_down")());
    } catch (const std::exception&) {
      // A computation that nobody waited for has failed, or the user gave up on it.
    }
    skip_jax_shutdown_if_a_rank_died(world_.comm);
    // JAX goes on to wait for the other processes, which must not be waiting for this one,
    // whether in a group of XLA's or in a communicator of the program's own.
    const WithoutGil unlocked;
    for (const auto& comm : CommHandle::all_open()) {
      try {
        comm.close(failing);
      } catch (const std::exception&) {
        // An interrupted close breaks the group, which tells the others just as well.
      }
    }
  }

  XlaGroup* split(int color, int key) noexcept override {
    auto group = std::make_unique<XlaGroup>();
    if (!attempt(world_, [&](const CommHandle& world) {
          group->comm = form(world, {color, key});
        })) {
      group->failure = last_error_;
      // XLA's all_to_all complains of such a group's size before it makes a call that could fail.
      std::fprintf(stderr, "closeranks: %s\n", last_error());
    }
    return group.release();
  }

  void release(XlaGroup* group) noexcept override { delete group; }

  int rank(const XlaGroup* group) noexcept override {
    const auto& comm = (group != nullptr ? *group : world_).comm;
    return comm ? comm.rank() : -1;
  }

  int size(const XlaGroup* group) noexcept override {
    const auto& comm = (group != nullptr ? *group : world_).comm;
    return comm ? comm.size() : 0;
  }

  bool all_reduce(XlaGroup& group, const void* input, void* output, std::size_t count, DType dtype,
                  Op op) noexcept override {
    return attempt(group, [&](const CommHandle& comm) {
      comm.run_plain(
          {Collective::all_reduce, Array(input, count, dtype), Array(output, count, dtype), op},
          Mode::blocking);
    });
  }

  bool reduce_scatter(XlaGroup& group, const void* input, void* output, std::size_t count,
                      DType dtype, Op op) noexcept override {
    return attempt(group, [&](const CommHandle& comm) {
      comm.run({Collective::reduce_scatter, Array(input, count * comm.size(), dtype),
                Array(output, count, dtype), op},
               Mode::blocking);
    });
  }

  bool all_gather(XlaGroup& group, const void* input, void* output, std::size_t count,
                  DType dtype) noexcept override {
    return attempt(group, [&](const CommHandle& comm) {
      comm.run({Collective::all_gather, Array(input, count, dtype),
                Array(output, count * comm.size(), dtype)},
               Mode::blocking);
    });
  }

  XlaTransfer* send(XlaGroup& group, const void* input, std::size_t count, DType dtype,
                    int destination, int tag) noexcept override {
    return begin(group, [&](const CommHandle& comm) {
      return comm.send(Array(input, count, dtype), destination, tag, Mode::async);
    });
  }

  XlaTransfer* recv(XlaGroup& group, void* output, std::size_t count, DType dtype, int source,
                    int tag) noexcept override {
    return begin(group, [&](const CommHandle& comm) {
      return comm.recv(Array(output, count, dtype), source, tag, Mode::async);
    });
  }

  bool wait(XlaTransfer* transfer) noexcept override {
    const std::unique_ptr<XlaTransfer> owned(transfer);
    return attempt(owned->group, [&](const CommHandle&) { owned->work.wait(); });
  }

  const char* last_error() noexcept override { return last_error_.c_str(); }

 private:
  template <class Call>
  static bool attempt(XlaGroup& group, Call&& call) {
    if (!group.comm) {
      last_error_ = group.failure;
      return false;
    }
    try {
      const XlaCallScope interruptible(group.comm);
      call(group.comm);
      return true;
    } catch (const std::exception&) {
      last_error_ = current_failure();
      break_all_groups(group.comm, last_error_);
      return false;
    }
  }

  template <class Start>
  static XlaTransfer* begin(XlaGroup& group, Start&& start) {
    XlaTransfer* transfer = nullptr;
    attempt(group, [&](const CommHandle& comm) { transfer = new XlaTransfer{group, start(comm)}; });
    return transfer;
  }

  CommHandle form(const CommHandle& world, XlaPlace mine) {
    const std::vector<XlaPlace> places = gather_places(world, mine);
    require_whole_groups(places);
    // If the group of all is the world itself, a process that skips a split and goes on to a
    // collective of all gets a Mismatch, where it would otherwise wait.
    int rank = 0;
    const auto in_order = [&](XlaPlace each) {
      return each.color == mine.color && each.key == rank++;
    };
    if (std::ranges::all_of(places, in_order)) return world_.comm;
    return world.split(mine.color, mine.key);
  }

  static inline thread_local std::string last_error_;

  XlaGroup world_;
  /// Outlast finish(), or peers would take this rank for dead and skip JAX's shutdown.
  std::optional<internal::Services> services_;
};

}  // namespace

void bind_xla_groups(nb::module_& module) {
  XlaCalls* calls = &internal::per_process<XlaGroups>();
  module.attr("_xla_calls") = nb::capsule(calls, XlaCalls::kCapsule);
}

}  // namespace closeranks::python
