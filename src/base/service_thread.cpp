#include "base/service_thread.hpp"

#include <chrono>
#include <cstdio>
#include <utility>

#include "base/system.hpp"

namespace closeranks::internal {

void ServiceThread::start(const char* name, std::function<void()> step) {
  stopping_ = false;
  thread_ = start_thread(name, [this, name, step = std::move(step)] {
    for (bool printed = false; !stopping();) {
      try {
        step();
      } catch (const std::exception& error) {
        if (!std::exchange(printed, true)) print_thread_failure(name, error);
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
  });
}

void ServiceThread::stop(const std::function<void()>& wake) {
  if (!running()) return;
  stopping_ = true;
  wake();
  thread_.join();
}

void print_thread_failure(const char* name, const std::exception& error) {
  std::fprintf(stderr, "closeranks: the thread %s has failed: %s\n", name, describe(error));
}

}  // namespace closeranks::internal
