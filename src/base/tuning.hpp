#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "base/system.hpp"

// The thresholds of waiting, slots and threads. The algorithms' are in collectives/tuning.hpp.
namespace closeranks::internal::tuning {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

// For SpinWait, which measures the times that these multiply.

/// A wait that ends in a sleep is then at most a sixteenth longer for the wake-up.
inline constexpr int kWakeUpsPerSpin = 16;
inline constexpr int kWakeUpsPerBackgroundSpin = 2;
/// A peer takes the same steps, but may be slower or a step behind.
inline constexpr int kStepsPerSpin = 4;
/// The manual promises a millisecond, and a small call spins in the fast path and again after it.
inline constexpr std::chrono::nanoseconds kLongestSpin = std::chrono::microseconds(500);

/// After a yield that outlasts a spin, waiters sleep instead for this many times as long.
inline constexpr int kPausePerLongYield = 8;
inline constexpr std::chrono::nanoseconds kLongestPauseInYielding = std::chrono::milliseconds(50);

// Slots and copy threads, in bytes.

/// What one thread moves in a step. The second-level cache must hold slots, input and output.
constexpr std::size_t piece_for(std::size_t second_level_bytes) {
  return std::clamp(second_level_bytes / 8, 128 * kKiB, 512 * kKiB);
}
/// This bounds the shared memory.
inline constexpr std::size_t kLargestSlot = kMiB;

/// From here on an output is written with non-temporal stores, which saves reading it first.
constexpr std::size_t stream_from(std::size_t last_level_bytes, std::size_t ranks) {
  return std::clamp(last_level_bytes / (2 * ranks), 2 * kMiB, 64 * kMiB);
}

/// Copying this much takes about ten times as long as handing it to a thread.
inline constexpr std::size_t kSmallestPartForAThread = 32 * kKiB;
/// Not measured: this many threads fill the largest slot with a piece each.
inline constexpr int kMostThreads = 8;

}  // namespace closeranks::internal::tuning
