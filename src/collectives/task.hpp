#pragma once

#include <coroutine>
#include <cstddef>
#include <utility>

namespace closeranks::internal {

class Exchange;

/// An algorithm in progress: a coroutine that takes an Exchange and stops after each step.
class Task {
 public:
  struct promise_type {
    /// A communicator runs one task at a time, so all its frames reuse one block.
    static void* operator new(std::size_t bytes, Exchange& exchange);
    static void operator delete(void* /*frame*/) {}

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    static void return_void() {}
    [[noreturn]] static void unhandled_exception() { throw; }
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

  /// Runs up to the next step. True if it has finished instead.
  bool resume() {
    handle_.resume();
    return handle_.done();
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace closeranks::internal
