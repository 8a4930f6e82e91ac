#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "base/system.hpp"

// The thresholds of waiting, slots and threads. The algorithms' are in collectives/tuning.hpp.
namespace closeranks::internal::tuning {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

// Waiting.

/// These take about 1 µs, a few times as long as a peer on another core takes to answer.
inline constexpr int kPollsBeforeYielding = 64;
/// A yield is well below this if nothing else wants the core, and above it if something ran.
inline constexpr std::chrono::nanoseconds kYieldThatSwitched{1500};
/// Yielding lets a peer on the same core run, and costs far less than a sleep and a wake-up.
inline constexpr std::chrono::microseconds kYieldFor{1000};
/// An asynchronous call tries this long to end on the caller's thread, a quarter of a wake-up.
inline constexpr std::chrono::microseconds kLingerFor{10};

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
