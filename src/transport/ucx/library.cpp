#include "transport/ucx/library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <list>
#include <vector>

#include "base/descriptor_limit.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal::ucx {
namespace {

constexpr unsigned kOldestMinorVersion = 13;

struct Default {
  const char* name;
  const char* assignment;
  /// Another variable by which the user asks for the opposite.
  const char* rival = name;
};

constexpr std::array<Default, 5> kDefaults{{
    {"UCX_HANDLE_ERRORS", "UCX_HANDLE_ERRORS=none", "UCX_ERROR_SIGNALS"},
    {"UCX_DEBUG_SIGNO", "UCX_DEBUG_SIGNO=0"},  // Or it swallows SIGHUP.
    {"UCX_LOG_LEVEL", "UCX_LOG_LEVEL=fatal"},
    // Or it patches munmap and its kin, for a cache of registrations. The rings keep their own.
    {"UCX_MEM_EVENTS", "UCX_MEM_EVENTS=no"},
    // Or it starts the GPUs' drivers, which then ignore CUDA_VISIBLE_DEVICES and break in a fork.
    {"UCX_MODULES", "UCX_MODULES=^cuda,rocm,ze,gaudi"},
}};

/// Adds the defaults to the environment for as long as it lives. UCX acts on them while it loads,
/// so there is no other way to pass them. Unlike setenv, this frees nothing under another thread.
class DefaultsInEnvironment {
 public:
  DefaultsInEnvironment() {
    static auto* const copies = new std::list<std::vector<char*>>;
    std::vector<char*>& copy = copies->emplace_back();
    for (char** entry = original_; entry != nullptr && *entry != nullptr; ++entry) {
      copy.push_back(*entry);
    }
    for (const Default& setting : kDefaults) {
      if (std::getenv(setting.name) != nullptr || std::getenv(setting.rival) != nullptr) continue;
      copy.push_back(const_cast<char*>(setting.assignment));
      added_.push_back(setting.name);
    }
    copy.push_back(nullptr);
    environ = extended_ = copy.data();
  }
  DefaultsInEnvironment(const DefaultsInEnvironment&) = delete;
  DefaultsInEnvironment& operator=(const DefaultsInEnvironment&) = delete;

  ~DefaultsInEnvironment() {
    if (environ == extended_) {
      environ = original_;
    } else {  // Somebody has called setenv, which may have freed the original.
      for (const char* name : added_) unsetenv(name);
    }
  }

 private:
  char** original_ = environ;
  char** extended_;
  std::vector<const char*> added_;
};

void* open_library() {
  const DefaultsInEnvironment defaults;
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

Library load() {
  // UCX aborts the process if it runs out of descriptors as it starts.
  if (const std::string advice = descriptor_advice_if_scarce(); !advice.empty()) {
    throw Error("could not start UCX" + advice);
  }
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
  return library;
}

}  // namespace

void Library::check(ucs_status_t status, const char* action) const {
  if (status == UCS_OK) return;
  throw Error(concat("UCX could not ", action, ": ", status_string(status),
                     " (check the UCX_* variables; UCX_LOG_LEVEL=info says more)",
                     descriptor_advice_if_scarce()));
}

const Library& ucp() {
  static const Library library = load();
  return library;
}

}  // namespace closeranks::internal::ucx
