#include "transport/ucx/library.hpp"

#include <dlfcn.h>
#include <ucm/api/ucm.h>

#include <csignal>
#include <cstdlib>
#include <utility>
#include <vector>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal::ucx {
namespace {

constexpr unsigned kOldestMinorVersion = 13;

bool user_set(const char* variable) { return std::getenv(variable) != nullptr; }

/// Takes back the handlers that UCX installs as it loads, unless the user asked for them.
class SignalHandlersKept {
 public:
  SignalHandlersKept() {
    if (!user_set("UCX_DEBUG_SIGNO")) keep(SIGHUP);
    if (user_set("UCX_HANDLE_ERRORS") || user_set("UCX_ERROR_SIGNALS")) return;
    for (const int number : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) keep(number);
    keeps_stack_ = sigaltstack(nullptr, &stack_) == 0;
  }
  SignalHandlersKept(const SignalHandlersKept&) = delete;
  SignalHandlersKept& operator=(const SignalHandlersKept&) = delete;
  ~SignalHandlersKept() {
    for (const auto& [number, action] : actions_) sigaction(number, &action, nullptr);
    if (keeps_stack_) sigaltstack(&stack_, nullptr);
  }

 private:
  void keep(int number) {
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) == 0) actions_.emplace_back(number, action);
  }

  std::vector<std::pair<int, struct sigaction>> actions_;
  stack_t stack_{};
  bool keeps_stack_ = false;
};

void* open_library() {
  const SignalHandlersKept kept;
  void* handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    throw Error(
        concat("could not load UCX: ", dlerror(), " (install it, or add it to LD_LIBRARY_PATH)"));
  }
  return handle;
}

template <class Pointer>
void find(void* handle, const char* name, Pointer& pointer) {
  pointer = reinterpret_cast<Pointer>(dlsym(handle, name));
  if (pointer == nullptr) {
    throw Error(concat("could not load UCX: it lacks ", name, "; version 1.", kOldestMinorVersion,
                       " or newer is needed"));
  }
}

// Not through the environment, which other threads may be reading.
void change_defaults(void* handle) {
  if (!user_set("UCX_LOG_LEVEL")) {
    ucs_status_t (*set_option)(const char*, const char*) = nullptr;
    find(handle, "ucs_global_opts_set_value", set_option);
    set_option("LOG_LEVEL", "fatal");
  }
  // UCX patches mmap and its kin to keep a cache of registrations. The rings hold their own.
  auto* memory_options = static_cast<ucm_global_config_t*>(dlsym(handle, "ucm_global_opts"));
  if (memory_options != nullptr && !user_set("UCX_MEM_EVENTS")) memory_options->enable_events = 0;
}

Library load() {
  const bool program_uses_ucx = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  void* handle = open_library();
  Library library{};
#define CLOSERANKS_FIND(name) find(handle, "ucp_" #name, library.name);
  CLOSERANKS_UCP_FUNCTIONS(CLOSERANKS_FIND)
#undef CLOSERANKS_FIND
  find(handle, "ucs_status_string", library.status_string);

  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  library.get_version(&major, &minor, &release);
  if (major == 1 && minor < kOldestMinorVersion) {
    throw Error(concat("UCX 1.", minor, " is too old: version 1.", kOldestMinorVersion,
                       " or newer is needed"));
  }
  if (!program_uses_ucx) change_defaults(handle);
  return library;
}

}  // namespace

void Library::check(ucs_status_t status, const char* action) const {
  if (status == UCS_OK) return;
  throw Error(concat("UCX could not ", action, ": ", status_string(status),
                     " (check the UCX_* variables; UCX_LOG_LEVEL=info says more)"));
}

const Library& ucp() {
  static const Library library = load();
  return library;
}

}  // namespace closeranks::internal::ucx
