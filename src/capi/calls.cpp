// The C functions that move data, and their works.
#include <memory>

#include "capi/arguments.hpp"
#include "capi/c_call.hpp"
#include "capi/status.hpp"

using namespace closeranks;
using namespace closeranks::internal;

namespace {

/// Runs start(communicator, mode), which returns a Work.
template <class Start>
closeranks_status launch(closeranks_comm* comm, closeranks_work** work, Start&& start) {
  return status_of([&] {
    // Allocated first, because a call that has started must get its handle.
    auto handle = work == nullptr ? nullptr : std::make_unique<closeranks_work>();
    Work started = start(communicator_of(comm), handle ? Mode::async : Mode::blocking);
    if (!handle) return;
    handle->work = std::move(started);
    *work = handle.release();
  });
}

template <class Start>
closeranks_status launch(closeranks_comm* comm, closeranks_work** work, Collective collective,
                         const CArguments& given, Start&& start) {
  return launch(comm, work, [&](Communicator& on, Mode mode) {
    return start(on, CCall::convert(on, collective, given, mode), mode);
  });
}

}  // namespace

closeranks_status closeranks_all_reduce(closeranks_comm* comm, const void* input, void* output,
                                        size_t count, closeranks_dtype dtype, closeranks_op op,
                                        const closeranks_call_options* options,
                                        closeranks_work** work) {
  const auto start = [](Communicator& on, const Call& call, Mode mode) {
    return on.all_reduce(call.input.whole(), call.output.whole(), call.reduction, mode, call.wire);
  };
  return launch(comm, work, Collective::all_reduce, {input, output, count, dtype, options, op},
                start);
}

closeranks_status closeranks_reduce(closeranks_comm* comm, const void* input, void* output,
                                    size_t count, closeranks_dtype dtype, closeranks_op op,
                                    int root, const closeranks_call_options* options,
                                    closeranks_work** work) {
  const auto start = [](Communicator& on, const Call& call, Mode mode) {
    return on.reduce(call.input.whole(), call.output.whole(), call.root, call.reduction, mode);
  };
  return launch(comm, work, Collective::reduce, {input, output, count, dtype, options, op, root},
                start);
}

closeranks_status closeranks_broadcast(closeranks_comm* comm, const void* input, void* output,
                                       size_t count, closeranks_dtype dtype, int root,
                                       const closeranks_call_options* options,
                                       closeranks_work** work) {
  const auto start = [](Communicator& on, const Call& call, Mode mode) {
    return on.broadcast(call.input.whole(), call.output.whole(), call.root, mode, call.wire);
  };
  return launch(comm, work, Collective::broadcast, {input, output, count, dtype, options, {}, root},
                start);
}

closeranks_status closeranks_all_gather(closeranks_comm* comm, const void* input, void* output,
                                        size_t count, closeranks_dtype dtype,
                                        const closeranks_call_options* options,
                                        closeranks_work** work) {
  const auto start = [](Communicator& on, const Call& call, Mode mode) {
    return on.all_gather(call.input.whole(), call.output, mode, call.wire);
  };
  return launch(comm, work, Collective::all_gather, {input, output, count, dtype, options}, start);
}

closeranks_status closeranks_gather(closeranks_comm* comm, const void* input, void* output,
                                    size_t count, closeranks_dtype dtype, int root,
                                    const closeranks_call_options* options,
                                    closeranks_work** work) {
  const auto start = [](Communicator& on, const Call& call, Mode mode) {
    return on.gather(call.input.whole(), call.output, call.root, mode);
  };
  return launch(comm, work, Collective::gather, {input, output, count, dtype, options, {}, root},
                start);
}

closeranks_status closeranks_scatter(closeranks_comm* comm, const void* input, void* output,
                                     size_t count, closeranks_dtype dtype, int root,
                                     const closeranks_call_options* options,
                                     closeranks_work** work) {
  const auto start = [](Communicator& on, const Call& call, Mode mode) {
    return on.scatter(call.input, call.output.whole(), call.root, mode);
  };
  return launch(comm, work, Collective::scatter, {input, output, count, dtype, options, {}, root},
                start);
}

closeranks_status closeranks_reduce_scatter(closeranks_comm* comm, const void* input, void* output,
                                            size_t count, closeranks_dtype dtype, closeranks_op op,
                                            const closeranks_call_options* options,
                                            closeranks_work** work) {
  const auto start = [](Communicator& on, const Call& call, Mode mode) {
    return on.reduce_scatter(call.input, call.output.whole(), call.reduction, mode, call.wire);
  };
  return launch(comm, work, Collective::reduce_scatter, {input, output, count, dtype, options, op},
                start);
}

closeranks_status closeranks_all_to_all(closeranks_comm* comm, const void* input, void* output,
                                        size_t count, closeranks_dtype dtype,
                                        const closeranks_call_options* options,
                                        closeranks_work** work) {
  const auto start = [](Communicator& on, const Call& call, Mode mode) {
    return on.all_to_all(call.input, call.output, mode, call.wire);
  };
  return launch(comm, work, Collective::all_to_all, {input, output, count, dtype, options}, start);
}

closeranks_status closeranks_barrier(closeranks_comm* comm, double timeout,
                                     closeranks_work** work) {
  return launch(comm, work, [&](Communicator& on, Mode mode) {
    return on.barrier(timeout_unless_zero(timeout), mode);
  });
}

closeranks_status closeranks_agree(closeranks_comm* comm, bool flag, bool* all) {
  return status_of([&] {
    Communicator& on = communicator_of(comm);
    CCall::require_result(on, Collective::agree, all, "all");
    *all = on.agree(flag);
  });
}

closeranks_status closeranks_send(closeranks_comm* comm, const void* input, size_t count,
                                  closeranks_dtype dtype, int destination, int64_t tag,
                                  closeranks_work** work) {
  return launch(comm, work, [&](Communicator& on, Mode mode) {
    return on.send(CCall::array(input, count, dtype), destination, tag, mode);
  });
}

closeranks_status closeranks_recv(closeranks_comm* comm, void* output, size_t count,
                                  closeranks_dtype dtype, int source, int64_t tag, int* sender,
                                  closeranks_work** work) {
  return launch(comm, work, [&](Communicator& on, Mode mode) {
    Work started = on.recv(CCall::array(output, count, dtype), source, tag, mode);
    if (sender != nullptr && mode == Mode::blocking) *sender = started.source();
    return started;
  });
}

closeranks_status closeranks_work_wait(closeranks_work* work) {
  return status_of([&] { required(work, "work").work.wait(); });
}

closeranks_status closeranks_work_test(closeranks_work* work, double timeout, bool* done) {
  return status_of([&] {
    const Work& tested = required(work, "work").work;
    required(done, "done");
    try {
      *done = tested.wait(Seconds(timeout));
    } catch (...) {
      *done = tested.done();
      throw;
    }
  });
}

int closeranks_work_sender(const closeranks_work* work) {
  return work == nullptr ? any_source : work->work.source();
}

void closeranks_work_free(closeranks_work* work) { delete work; }
