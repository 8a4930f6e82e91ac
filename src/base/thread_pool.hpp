#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "base/system.hpp"

namespace closeranks::internal {

/// The threads that help this process move a large message. They start when first needed.
class ThreadPool {
 public:
  /// Calls work(offset, bytes) on parts that make up `bytes`, with up to `threads` threads, and
  /// returns when all are done. Parts start at multiples of 4 KiB. `work` must not throw.
  template <class Work>
  static void share(int threads, std::size_t bytes, const Work& work) {
    get().run(threads, bytes, &work, [](const void* erased, std::size_t offset, std::size_t part) {
      (*static_cast<const Work*>(erased))(offset, part);
    });
  }

  /// Ends the threads. They start again when needed.
  static void stop();

 private:
  using Run = void (*)(const void*, std::size_t, std::size_t);

  static constexpr std::uint32_t kStop = 1U << 31;

  static ThreadPool& get();
  void run(int threads, std::size_t bytes, const void* work, Run run);
  void start_helpers(int threads);
  void help(int part);
  void try_part(int part);

  std::mutex leading_;
  std::vector<std::thread> helpers_;

  // The job. It stays in place while any of its parts is unfinished.
  const void* work_ = nullptr;
  Run run_ = nullptr;
  std::size_t bytes_ = 0;
  std::size_t part_bytes_ = 0;

  alignas(kCacheLine) std::atomic<std::uint32_t> unclaimed_{0};  ///< One bit per part.
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
};

}  // namespace closeranks::internal
