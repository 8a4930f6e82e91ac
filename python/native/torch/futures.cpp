// Lets one Python thread wait for any number of calls, which may end in any order.

#include <nanobind/stl/optional.h>

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "calls/py_communicator.hpp"
#include "calls/work.hpp"

namespace closeranks::python {
namespace {

/// _native.pyi describes it.
class CompletionQueue {
 public:
  void watch(nb::handle_t<PyWork> call, std::int64_t ticket) {
    const Work& work = nb::cast<const PyWork&>(call).request();
    internal::CommunicatorImpl::mark_awaited(work);
    auto entry = std::make_unique<Entry>(state_, ticket);
    // A Work that is dropped early needs the request's one listener for itself.
    entry->call = call.inc_ref();
    internal::CommunicatorImpl::listen(work, *entry.release());
  }

  void put(std::int64_t ticket) { (new Entry(state_, ticket))->request_ended(); }

  std::optional<std::int64_t> get(double seconds) {
    const std::unique_ptr<Entry> entry(without_gil([&]() -> Entry* {
      std::unique_lock lock(state_->mutex);
      if (!state_->filled.wait_for(lock, Seconds(seconds),
                                   [&] { return state_->first != nullptr; }))
        return nullptr;
      return std::exchange(state_->first, state_->first->next);
    }));
    if (!entry) return std::nullopt;
    entry->call.dec_ref();
    return entry->ticket;
  }

  bool empty() const {
    const std::lock_guard lock(state_->mutex);
    return state_->first == nullptr;
  }

 private:
  struct Entry;

  struct State {
    std::mutex mutex;
    std::condition_variable filled;
    Entry* first = nullptr;
    Entry* last = nullptr;
  };

  /// Owns itself until get() takes it, so that the end of a call needs no memory.
  struct Entry final : internal::Listener {
    Entry(std::shared_ptr<State> queue, std::int64_t number)
        : state(std::move(queue)), ticket(number) {}

    void request_ended() noexcept override {
      const std::shared_ptr<State> queue = state;
      {
        const std::lock_guard lock(queue->mutex);
        (queue->first == nullptr ? queue->first : queue->last->next) = this;
        queue->last = this;
      }
      queue->filled.notify_one();
    }

    std::shared_ptr<State> state;
    std::int64_t ticket;
    nb::handle call;
    Entry* next = nullptr;
  };

  // To destroy a condition variable waits for its waiters, which a forked child has lost.
  std::shared_ptr<State> state_{new State, [fork_guard = internal::ForkGuard()](State* state) {
                                  if (!fork_guard.inherited()) delete state;
                                }};
};

}  // namespace

void bind_torch_futures(nb::module_& module) {
  nb::class_<CompletionQueue>(module, "CompletionQueue")
      .def(nb::init<>())
      .def("watch", &CompletionQueue::watch)
      .def("put", &CompletionQueue::put)
      .def("get", &CompletionQueue::get)
      .def("empty", &CompletionQueue::empty);
}

}  // namespace closeranks::python
