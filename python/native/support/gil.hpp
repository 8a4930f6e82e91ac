#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace closeranks::python {

/// Lets other Python threads run for as long as it lives.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // While it shuts down, Python ends a daemon thread by unwinding it from here, which would
      // abort the process. So the thread stays here until the process ends.
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

template <class Function>
auto without_gil(Function&& function) {
  const WithoutGil unlocked;
  return function();
}

}  // namespace closeranks::python
