#include "injection.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <new>
#include <system_error>

namespace closeranks::testing {
namespace {

constexpr int kDescriptorLimit = 128;

std::atomic<Shortage> armed_shortage{};
std::atomic<long> requests_left{0};
std::atomic<bool> began{false};
std::atomic<bool> lasting{false};
std::atomic<std::size_t> heap_bytes{0};
std::atomic<std::size_t> heap_limit{0};

std::mutex fillers_mutex;
std::array<int, kDescriptorLimit> fillers;
std::size_t filler_count = 0;

/// Counts a request, and says whether it is the n-th.
bool begins(Shortage shortage) {
  if (armed_shortage != shortage || requests_left <= 0 || --requests_left != 0) return false;
  heap_limit = heap_bytes.load();
  lasting = began = true;
  return true;
}

bool lacks(Shortage shortage) {
  return begins(shortage) || (lasting && armed_shortage == shortage);
}

void count_descriptor() {
  const std::lock_guard lock(fillers_mutex);
  if (!begins(Shortage::descriptors)) return;
  while ((fillers[filler_count] = dup(STDERR_FILENO)) >= 0) ++filler_count;
}

void* allocate(std::size_t bytes, std::size_t alignment) {
  while (begins(Shortage::one_allocation) ||
         (lacks(Shortage::memory) && heap_bytes + bytes > heap_limit)) {
    const std::new_handler handler = std::get_new_handler();
    if (handler == nullptr) throw std::bad_alloc();
    handler();
  }
  void* block = memalign(alignment, std::max<std::size_t>(bytes, 1));
  heap_bytes += malloc_usable_size(block);
  return block;
}

void* allocate_or_null(std::size_t bytes) noexcept try {
  return allocate(bytes, __STDCPP_DEFAULT_NEW_ALIGNMENT__);
} catch (const std::bad_alloc&) {
  return nullptr;
}

void release(void* block) noexcept {
  heap_bytes -= malloc_usable_size(block);
  std::free(block);
}

}  // namespace

void arm_shortage(Shortage shortage, long n) {
  // The upper half is for pipe(), which every thread may call at once.
  const rlimit limit{kDescriptorLimit, 2UL * kDescriptorLimit};
  setrlimit(RLIMIT_NOFILE, &limit);
  armed_shortage = shortage;
  requests_left = n;
}

void end_shortage() {
  const std::lock_guard lock(fillers_mutex);
  lasting = false;
  while (filler_count != 0) close(fillers[--filler_count]);
}

bool disarm_shortage() {
  requests_left = 0;
  end_shortage();
  return began.exchange(false);
}

std::size_t live_heap_bytes() { return heap_bytes; }

}  // namespace closeranks::testing

using namespace closeranks::testing;

// The sanitizers replace every form, so none may be left to them.
void* operator new(std::size_t bytes) { return allocate(bytes, __STDCPP_DEFAULT_NEW_ALIGNMENT__); }
void* operator new[](std::size_t bytes) { return operator new(bytes); }
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return allocate_or_null(bytes);
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* block) noexcept { release(block); }
void operator delete[](void* block) noexcept { release(block); }
void operator delete(void* block, std::size_t /*bytes*/) noexcept { release(block); }
void operator delete[](void* block, std::size_t /*bytes*/) noexcept { release(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { release(block); }
void operator delete(void* block, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  release(block);
}

// The linker's --wrap chooses these names.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

#define COUNT_DESCRIPTOR(name, parameters, arguments) \
  int __real_##name parameters;                       \
  int __wrap_##name parameters {                      \
    count_descriptor();                               \
    return __real_##name arguments;                   \
  }

COUNT_DESCRIPTOR(accept4, (int fd, sockaddr* to, socklen_t* size, int flags), (fd, to, size, flags))
COUNT_DESCRIPTOR(epoll_create1, (int flags), (flags))
COUNT_DESCRIPTOR(eventfd, (unsigned count, int flags), (count, flags))
COUNT_DESCRIPTOR(memfd_create, (const char* name, unsigned flags), (name, flags))
COUNT_DESCRIPTOR(socket, (int family, int type, int protocol), (family, type, protocol))
COUNT_DESCRIPTOR(socketpair, (int family, int type, int code, int* ends),
                 (family, type, code, ends))

// UBSan checks an object's type through a pipe, and without one reports that the type is wrong.
[[gnu::visibility("default")]] int pipe(int pipedes[2]) noexcept {
  const std::lock_guard lock(fillers_mutex);
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit raised{before.rlim_max, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  const int result = pipe2(pipedes, 0);
  setrlimit(RLIMIT_NOFILE, &before);
  return result;
}

ssize_t __real_recvmsg(int fd, msghdr* message, int flags);
ssize_t __wrap_recvmsg(int fd, msghdr* message, int flags) {
  // With no room for control data, a look at a packet shows whether it carries descriptors.
  msghdr look{};
  if (message->msg_controllen != 0 && __real_recvmsg(fd, &look, MSG_PEEK) >= 0 &&
      (look.msg_flags & MSG_CTRUNC) != 0) {
    count_descriptor();
  }
  return __real_recvmsg(fd, message, flags);
}

void* __real_mmap(void* place, std::size_t bytes, int protection, int flags, int fd, off_t offset);
void* __wrap_mmap(void* place, std::size_t bytes, int protection, int flags, int fd, off_t offset) {
  if ((flags & MAP_FIXED) != 0 || !lacks(Shortage::address_space))
    return __real_mmap(place, bytes, protection, flags, fd, offset);
  errno = ENOMEM;
  return MAP_FAILED;
}

// std::thread::_M_start_thread, since the call to pthread_create is inside libstdc++.
#define START_THREAD(prefix) \
  prefix##_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE
void START_THREAD(__real_)(void* thread, void* state, void* unused);
void START_THREAD(__wrap_)(void* thread, void* state, void* unused) {
  if (lacks(Shortage::threads)) throw std::system_error(EAGAIN, std::generic_category());
  START_THREAD(__real_)(thread, state, unused);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
