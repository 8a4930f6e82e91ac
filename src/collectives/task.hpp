#pragma once

#include <coroutine>
#include <cstddef>
#include <exception>
#include <utility>
#include <vector>

namespace closeranks::internal {

/// Memory for the frame of one coroutine at a time, which saves a call its heap allocation.
struct FrameCache {
  std::vector<std::max_align_t> frame;
  bool frame_in_use = false;
};

/// An algorithm in progress: a coroutine that stops whenever it has to wait for other ranks. One
/// task may await another.
class Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    /// A task whose only parameter is a FrameCache, as a CollectiveContext is, uses it if it is
    /// free.
    static void* operator new(std::size_t bytes, FrameCache& cache);
    static void* operator new(std::size_t bytes);
    static void operator delete(void* frame);

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    static void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }

    Task* awaited = nullptr;
    std::exception_ptr error;
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  explicit operator bool() const { return static_cast<bool>(handle_); }

  /// Runs up to the next wait. True if it has finished instead. Throws what the task throws.
  bool resume() {
    promise_type& promise = handle_.promise();
    do {
      if (promise.awaited != nullptr && !promise.awaited->resume()) return false;
      promise.awaited = nullptr;
      handle_.resume();
    } while (promise.awaited != nullptr);
    if (promise.error) std::rethrow_exception(promise.error);
    return handle_.done();
  }

  static bool await_ready() { return false; }
  void await_suspend(Handle parent) { parent.promise().awaited = this; }
  static void await_resume() {}

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace closeranks::internal
