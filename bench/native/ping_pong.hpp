#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

namespace bench {

/// Two flags that two CPUs pass back and forth. It starts as zeros, and may be in shared memory.
class PingPong {
 public:
  /// The seconds of one round trip. Another CPU must call answer() meanwhile.
  double serve() {
    std::uint64_t trip = there_.load();
    std::array<std::chrono::duration<double>, kBatches> batches{};
    for (auto& batch : batches) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < kTripsPerBatch; ++i) {
        there_.store(++trip, std::memory_order_release);
        await(back_, trip);
      }
      batch = std::chrono::steady_clock::now() - start;
    }
    std::ranges::sort(batches);
    return batches[kBatches / 2].count() / kTripsPerBatch;
  }

  void answer() {
    std::uint64_t trip = back_.load();
    for (int i = 0; i < kBatches * kTripsPerBatch; ++i) {
      await(there_, ++trip);
      back_.store(trip, std::memory_order_release);
    }
  }

 private:
  static constexpr int kBatches = 7;
  static constexpr int kTripsPerBatch = 30;

  static void await(const std::atomic<std::uint64_t>& flag, std::uint64_t trip) {
    while (flag.load(std::memory_order_acquire) < trip) {
    }
  }

  alignas(128) std::atomic<std::uint64_t> there_{0};
  alignas(128) std::atomic<std::uint64_t> back_{0};
};

}  // namespace bench
