#include "lifecycle/services.hpp"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/memory_reserve.hpp"
#include "base/pool_allocator.hpp"
#include "base/thread_pool.hpp"
#include "base/waiter.hpp"
#include "control/control_thread.hpp"
#include "lifecycle/status/status_server.hpp"
#include "rendezvous/join/join_requests.hpp"
#include "runtime/progress_thread.hpp"
#include "transport/net/network.hpp"

namespace closeranks::internal {
namespace {

/// Each part may not have started.
void stop_all_services() {
  StatusServer::get().stop();
  ProgressThread::stop();
  ThreadPool::stop();
  stop_join_listener();
  Network::stop();
  Endpoint::get().stop();
  ControlThread::get().stop();
  free_spare_blocks();
  free_reserve();
}

/// The last share may go on any service's thread, which could not join itself. So the control
/// thread, which knows when the agreements are over, stops the others and then ends.
class Lifetime {
 public:
  void acquire() {
    std::unique_lock lock(mutex_);
    while (!await(
        lock, [this] { return state_ != State::stopping; }, kInterruptInterval)) {
    }
    if (state_ == State::stopped) start();
    state_ = State::running;
    ++shares_;
  }

  void release() {
    const std::lock_guard lock(mutex_);
    if (--shares_ == 0) Mailbox::get().doorbell().ring(kCallers);
  }

  bool await_stop() {
    const auto ready = [this] {
      return shares_ != 0 || state_ == State::stopped || state_ == State::agreeing;
    };
    std::unique_lock lock(mutex_);
    while (!await(lock, ready, kInterruptInterval)) {
      lock.unlock();
      check_interrupt();
      lock.lock();
    }
    return state_ == State::stopped;
  }

 private:
  enum class State { stopped, running, agreeing, stopping };

  template <class Ready>
  bool await(std::unique_lock<std::mutex>& lock, Ready&& ready, Clock::duration limit) {
    ++waiters_;
    const bool in_time = changed_.wait_for(lock, limit, ready);
    --waiters_;
    if (state_ == State::stopped && thread_.joinable()) thread_.join();
    return in_time;
  }

  void start() {
    const ReserveScope reserve;
    try {
      require_reserve();
      Endpoint::get().start();
      ControlThread::get().start();
      StatusServer::get().start();
      ProgressThread::start();
      thread_ = start_thread("cr-control", [this] { run(); });
    } catch (...) {
      stop_all_services();
      throw;
    }
  }

  void run() {
    ControlThread::get().run([this](bool has_groups) { return may_stop(has_groups); });
    stop_all_services();
    const std::lock_guard lock(mutex_);
    state_ = State::stopped;
    if (waiters_ == 0) thread_.detach();
    changed_.notify_all();
  }

  bool may_stop(bool has_groups) {
    const std::lock_guard lock(mutex_);
    if (shares_ == 0 && !ControlThread::get().has_tasks())
      state_ = has_groups ? State::agreeing : State::stopping;
    changed_.notify_all();
    return state_ == State::stopping;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::stopped;
  int shares_ = 0;
  int waiters_ = 0;
  std::thread thread_;
};

}  // namespace

Services::Services() { per_process<Lifetime>().acquire(); }

Services::~Services() {
  if (!fork_guard_.inherited()) per_process<Lifetime>().release();
}

// A broken communicator has no last bytes that are worth outlasting an outage for.
bool Services::await_stop(bool broken) {
  Network::hurry(broken);
  try {
    return per_process<Lifetime>().await_stop();
  } catch (...) {
    Network::hurry(true);
    throw;
  }
}

}  // namespace closeranks::internal
