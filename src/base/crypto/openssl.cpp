#include "base/crypto/openssl.hpp"

#include <dlfcn.h>

#include <mutex>

#include "base/descriptor_limit.hpp"
#include "base/handles.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal::openssl {
namespace {

struct Shutdown {
  std::shared_mutex mutex;
  bool done = false;
};

// This runs only if another part of the program has started OpenSSL first, with its handler at
// exit.
void await_last_call() {
  Shutdown& shutdown = per_process<Shutdown>();
  const std::lock_guard lock(shutdown.mutex);
  shutdown.done = true;
}

[[noreturn]] void throw_missing(const char* cause) {
  throw Error(concat("CLOSERANKS_ENCRYPT needs OpenSSL 3, but libssl.so.3 cannot be loaded: ",
                     cause, descriptor_advice_if_scarce()));
}

Functions load() {
  void* library = dlopen("libssl.so.3", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw_missing(dlerror());
  Functions functions{};
#define CLOSERANKS_LOAD(name, ...)                                                    \
  functions.name = reinterpret_cast<decltype(functions.name)>(dlsym(library, #name)); \
  if (functions.name == nullptr) throw_missing("it lacks " #name);
  CLOSERANKS_OPENSSL_FUNCTIONS(CLOSERANKS_LOAD)
#undef CLOSERANKS_LOAD
  if (functions.OPENSSL_init_ssl(kInitNoAtexit, nullptr) != 1 ||
      functions.OPENSSL_atexit(await_last_call) != 1) {
    throw_missing("it does not start");
  }
  return functions;
}

const Functions& loaded() {
  static const Functions functions = load();
  return functions;
}

}  // namespace

// Any thread drives a link, and may have left errors of its own in OpenSSL's queue.
Library::Library()
    : functions_(loaded()),
      lock_(per_process<Shutdown>().mutex),
      running_(!per_process<Shutdown>().done) {
  if (running_) functions_.ERR_clear_error();
}

std::string Library::error() const {
  if (!running_) return "the program is exiting";
  const char* reason = functions_.ERR_reason_error_string(functions_.ERR_get_error());
  functions_.ERR_clear_error();
  return reason != nullptr ? reason : "OpenSSL gives no reason";
}

}  // namespace closeranks::internal::openssl
