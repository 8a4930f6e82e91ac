// Lets one Python thread wait for any number of calls, which may end in any order.

#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>

#include "calls/py_communicator.hpp"
#include "calls/work.hpp"

namespace closeranks::python {
namespace {

/// _native.pyi describes it.
class CompletionQueue {
 public:
  void watch(nb::handle_t<PyWork> call, nb::handle promise) {
    if (nb::getattr(promise, "watched").is(Py_True)) return;
    const Work& work = nb::cast<const PyWork&>(call).request();
    internal::mark_awaited(work);
    auto entry = std::make_unique<Entry>(state_);
    nb::setattr(promise, "watched", Py_True);  // No Ctrl-C can come before set_listener().
    // The promise holds the Work, which would take the request's one listener if it were dropped.
    entry->promise = promise.inc_ref();
    internal::set_listener(work, *entry.release());
  }

  void wake() { (new Entry(state_))->request_ended(); }

  nb::object get(double seconds) {
    const std::unique_ptr<Entry> entry(without_gil([&]() -> Entry* {
      std::unique_lock lock(state_->mutex);
      if (!state_->filled.wait_for(lock, Seconds(seconds),
                                   [&] { return state_->first != nullptr; }))
        return nullptr;
      return std::exchange(state_->first, state_->first->next);
    }));
    return entry && entry->promise ? nb::steal(entry->promise) : nb::none();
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
    explicit Entry(std::shared_ptr<State> queue) : state(std::move(queue)) {}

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
    nb::handle promise;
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
      .def("wake", &CompletionQueue::wake)
      .def("get", &CompletionQueue::get);
}

}  // namespace closeranks::python
