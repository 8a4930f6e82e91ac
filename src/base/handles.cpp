#include "base/handles.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <unordered_set>

#include "base/system.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::unordered_set<int> numbers;
};

OpenDescriptors& open_descriptors();

void close_all_in_child() {
  OpenDescriptors& open = open_descriptors();
  for (const int number : open.numbers) close(number);
  open.numbers.clear();
  ForkGuard::forks_so_far.fetch_add(1, std::memory_order_relaxed);
  open.mutex.unlock();
}

OpenDescriptors& open_descriptors() {
  static auto* const open = [] {
    auto* made = new OpenDescriptors;
    pthread_atfork([] { open_descriptors().mutex.lock(); },
                   [] { open_descriptors().mutex.unlock(); }, close_all_in_child);
    return made;
  }();
  return *open;
}

std::byte* map(void* place, std::size_t bytes, int flags, int file) {
  void* address = mmap(place, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (address == MAP_FAILED) throw_system_error("map shared memory");
  madvise(address, bytes, MADV_DONTFORK);
  return static_cast<std::byte*>(address);
}

// A daemon has closed its standard streams, yet some library will still write to them.
int above_standard_streams(int number) {
  if (number < 0 || number > STDERR_FILENO) return number;
  const int moved = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(number);
  if (moved < 0) errno = EMFILE;
  return moved;
}

}  // namespace

std::atomic<unsigned> ForkGuard::forks_so_far{0};

ForkGuard::ForkGuard() : forks_(forks_so_far.load(std::memory_order_relaxed)) {
  open_descriptors();  // Installs the fork handlers.
}

// Delegating makes the destructor close the descriptor if the insertion throws.
Fd::Fd(int number) : Fd() {
  number_ = above_standard_streams(number);
  if (number_ < 0) return;
  const std::lock_guard lock(open_descriptors().mutex);
  open_descriptors().numbers.insert(number_);
}

Fd::Fd(int number, const char* action) : Fd(number) {
  if (number_ < 0) throw_system_error(action);
}

Fd& Fd::operator=(Fd&& other) noexcept {
  std::swap(number_, other.number_);
  std::swap(fork_guard_, other.fork_guard_);
  other.reset();
  return *this;
}

void Fd::reset() {
  const int number = std::exchange(number_, -1);
  if (number < 0 || fork_guard_.inherited()) return;
  const std::lock_guard lock(open_descriptors().mutex);
  open_descriptors().numbers.erase(number);
  close(number);
}

Fd create_shared_memory(const char* label, std::size_t bytes) {
  Fd file(memfd_create(label, MFD_CLOEXEC), "create shared memory");
  // The file may have been a standard stream for a moment, and taken another thread's output.
  if (ftruncate(file.get(), 0) != 0 || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw_system_error("size shared memory");
  }
  return file;
}

Mapping::Mapping(const Fd& file, std::size_t least_bytes) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) throw_system_error("inspect shared memory");
  bytes_ = static_cast<std::size_t>(status.st_size);
  if (bytes_ < least_bytes) throw Error("a peer's shared memory has an unexpected size");
  data_ = map(nullptr, bytes_, MAP_SHARED, file.get());
}

Mapping::Mapping(std::size_t bytes)
    : data_(map(nullptr, bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1)), bytes_(bytes) {}

void Mapping::attach(const Fd& file) { map(data_, bytes_, MAP_SHARED | MAP_FIXED, file.get()); }

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  std::swap(fork_guard_, other.fork_guard_);
  return *this;
}

void Mapping::detach(std::size_t kept_bytes, const std::function<void(std::byte*)>& keep) {
  constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  const std::size_t head = std::min(bytes_, round_up(kept_bytes, getpagesize()));
  // The kernel swaps the pages atomically under the threads that use them. ThreadSanitizer would
  // take the C library's mmap for a write to every byte.
  if (head < bytes_) {
    syscall(SYS_mmap, data_ + head, bytes_ - head, PROT_READ | PROT_WRITE, kPrivate | MAP_FIXED, -1,
            0L);
  }
  void* copy =
      head == 0 ? MAP_FAILED : mmap(nullptr, head, PROT_READ | PROT_WRITE, kPrivate, -1, 0);
  if (copy == MAP_FAILED) return;
  keep(static_cast<std::byte*>(copy));
  if (mremap(copy, head, head, MREMAP_MAYMOVE | MREMAP_FIXED, data_) == MAP_FAILED)
    munmap(copy, head);
}

Mapping::~Mapping() {
  if (data_ != nullptr && !fork_guard_.inherited()) munmap(data_, bytes_);
}

}  // namespace closeranks::internal
