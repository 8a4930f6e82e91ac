#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>

namespace closeranks::internal {

/// A thread that repeats a step until it is stopped. It may be started again afterwards.
class ServiceThread {
 public:
  /// An exception ends only that step, and is printed.
  void start(const char* name, std::function<void()> step);
  /// wake() must make a step return that is waiting, or about to. Does nothing unless started.
  void stop(const std::function<void()>& wake);

  bool running() const { return thread_.joinable(); }
  bool stopping() const { return stopping_.load(); }

 private:
  std::thread thread_;
  std::atomic<bool> stopping_{false};
};

/// For an exception on a thread that has nobody to throw to.
void print_thread_failure(const char* name, const std::exception& error);

}  // namespace closeranks::internal
