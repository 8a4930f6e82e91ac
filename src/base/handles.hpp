#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <utility>

namespace closeranks::internal {

/// Remembers the process in which it was made. A forked child gets none of the library's threads,
/// descriptors or mappings, so it must leave alone every object that it inherited.
class ForkGuard {
 public:
  ForkGuard();

  bool inherited() const { return forks_ != forks_so_far.load(std::memory_order_relaxed); }

  static std::atomic<unsigned> forks_so_far;

 private:
  unsigned forks_;
};

/// The one T of this process. It is never destroyed, since threads use it until the process ends,
/// and a forked child gets a new one. T's constructor must be free of side effects.
template <class T>
T& per_process() {
  struct Holder {
    Holder* inherited;  // Keeps it reachable, so that leak checkers stay quiet.
    ForkGuard fork_guard;
    T value;
  };
  static std::atomic<Holder*> current{nullptr};
  Holder* holder = current.load(std::memory_order_acquire);
  while (holder == nullptr || holder->fork_guard.inherited()) {
    auto fresh = std::make_unique<Holder>();
    fresh->inherited = holder;
    if (current.compare_exchange_strong(holder, fresh.get())) return fresh.release()->value;
  }
  return holder->value;
}

/// An owned descriptor. It is closed in a forked child, which would otherwise keep this process's
/// sockets open and so hide its death. It is never 0, 1 or 2.
class Fd {
 public:
  Fd() = default;
  /// Empty, with errno set, if `number` is negative or cannot be moved above 2.
  explicit Fd(int number);
  /// Owns the result of a system call, or throws for errno if that failed.
  Fd(int number, const char* action);
  Fd(Fd&& other) noexcept { *this = std::move(other); }
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { reset(); }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  void reset();

 private:
  int number_ = -1;
  ForkGuard fork_guard_;
};

/// Zero-filled memory that has no name: it is shared by passing the descriptor, and the kernel
/// frees it with the last user.
Fd create_shared_memory(const char* label, std::size_t bytes);

/// The whole of a shared memory file, mapped. A forked child does not get it.
class Mapping {
 public:
  Mapping() = default;
  /// Throws unless the file has at least `least_bytes`.
  Mapping(const Fd& file, std::size_t least_bytes);
  /// Zeros that no other process sees, until attach().
  explicit Mapping(std::size_t bytes);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  std::byte* data() const { return data_; }
  std::size_t size() const { return bytes_; }
  /// Puts a file of the same size at the same addresses.
  void attach(const Fd& file);
  /// Lets go of the file. The addresses stay valid, and keep(copy) fills in what of the first
  /// `kept_bytes` is to keep its value.
  void detach(std::size_t kept_bytes = 0, const std::function<void(std::byte*)>& keep = {});

 private:
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
  ForkGuard fork_guard_;
};

}  // namespace closeranks::internal
