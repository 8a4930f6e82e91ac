#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace closeranks::internal {

/// A word in shared memory that the kernel marks as soon as a process begins to die. Its pidfd
/// fires only once its memory is freed, which for a large model takes a good part of a second.
class LivenessFutex {
 public:
  bool owner_died() const { return (word_.load() & FUTEX_OWNER_DIED) != 0; }

  /// Ties the word to this thread, which must last as long as the endpoint and use no robust mutex.
  /// Where the kernel refuses, the word is never marked.
  void hold() {
    static robust_list entry;
    static robust_list_head head;
    entry.next = &head.list;
    head = {{&entry},
            reinterpret_cast<std::intptr_t>(&word_) - reinterpret_cast<std::intptr_t>(&entry),
            nullptr};
    word_ = static_cast<std::uint32_t>(syscall(SYS_gettid));
    syscall(SYS_set_robust_list, &head, sizeof head);
  }

 private:
  std::atomic<std::uint32_t> word_{0};
};

}  // namespace closeranks::internal
