#include "base/system.hpp"

#include <pthread.h>
#include <sys/random.h>

#include <cerrno>
#include <csignal>
#include <system_error>

#include "base/descriptor_limit.hpp"
#include "base/memory_reserve.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace

void throw_system_error(const char* action) {
  const int code = errno;
  note_if_out_of_descriptors(code);
  throw Error(concat("could not ", action, ": ", std::generic_category().message(code),
                     descriptor_advice(code)));
}

const char* describe(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what();
}

std::uint64_t random_word() {
  std::uint64_t word = 0;
  while (getrandom(&word, sizeof word, 0) != sizeof word) {
    if (errno != EINTR) throw_system_error("get random bytes");
  }
  return word;
}

std::thread start_thread(const char* name, std::function<void()> body) try {
  const SignalsBlocked inherited_by_the_thread;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
    body();
  });
} catch (const std::system_error& error) {
  throw Error(concat("could not start a thread: ", error.code().message(),
                     " (see ulimit -u, ulimit -v and the container's limit on processes)"));
}

}  // namespace closeranks::internal
