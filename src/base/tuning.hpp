#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "base/system.hpp"

// Every threshold that chooses among ways to run a collective, with the measurement behind it.
// Times are microseconds on two Zen 3 cores (512 KiB of L2 each, 32 MiB of L3). They are "near"
// when they share the L3 and "far" when they do not. No threshold changes a result.
namespace closeranks::internal::tuning {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

// Waiting.

/// A peer on another core answers in 0.1 (near) to 0.45 (far), and these take about 1.6.
inline constexpr int kPollsBeforeYielding = 64;
/// A yield takes about 0.6 if nothing else wants the core, and over 2 if something ran.
inline constexpr std::chrono::nanoseconds kYieldThatSwitched{1500};
/// Yielding lets a peer on the same core run, and costs far less than a sleep and a wake-up.
inline constexpr std::chrono::microseconds kYieldFor{1000};

// One host.

/// Up to here every rank reduces the whole array, which takes one step instead of two. On two ranks
/// that takes 3.2 against 4.2 at 16 KiB (far), and 17.9 against 15.3 at 256 KiB (near).
constexpr std::size_t one_step_limit(int ranks) {
  return ranks == 2 ? 32 * kKiB : 16 * kKiB / ranks + 256;
}

/// Up to here a blocking call of one step goes past the coroutines, whose 0.4 is a tenth of it.
inline constexpr std::size_t kLargestShortcut = 64 * kKiB;

/// What one thread moves in a step. A 4 MiB all_gather takes 1110, 950, 915, 865 and 895 (far) in
/// pieces of 16, 32, 64, 128 and 256 KiB: a quarter of the L2 leaves room for the two slots, the
/// input and the output.
constexpr std::size_t piece_for(std::size_t second_level_bytes) {
  return std::clamp(second_level_bytes / 4, 128 * kKiB, 512 * kKiB);
}
/// This bounds staging memory.
inline constexpr std::size_t kLargestSlot = kMiB;

/// From here on an output is written past the caches, which saves reading it first. An all_gather
/// on two ranks then takes 466 against 298 at 4 MiB, and 2360 against 3780 at 16 MiB (near).
constexpr std::size_t stream_from(std::size_t last_level_bytes, std::size_t ranks) {
  return std::clamp(last_level_bytes / (2 * ranks), 2 * kMiB, 64 * kMiB);
}

/// In pieces, a broadcast's root writes while its peer reads. 64 KiB take 6.1 in two against 11.5
/// in one, and 256 KiB take 20 in four against 43 (Xeon). More ranks than two were not measured.
constexpr std::size_t broadcast_piece(std::size_t bytes, int ranks) {
  if (ranks != 2 || bytes < 16 * kKiB) return bytes;
  return round_up(bytes, 4 * kCacheLine) / (bytes <= 128 * kKiB ? 2 : 4);
}

/// A broadcast may stage past the caches too. 256 KiB then take 44 against 108 (far), but 38
/// against 15 (near), so the root times both ways on pieces of at least this size, this often.
inline constexpr std::size_t kSmallestTimedPiece = 4 * kKiB;
inline constexpr unsigned kPiecesBetweenTrials = 256;

/// Waking a rank's other threads takes about 50, a tenth of a call of this size.
inline constexpr std::size_t kSmallestCallForThreads = 8 * kMiB;
/// Handing out a part takes up to 1, and moving this much about 3.
inline constexpr std::size_t kSmallestPartForAThread = 32 * kKiB;
/// Not measured: this many fill the largest slot with a piece each.
inline constexpr int kMostThreads = 8;

// Several hosts.

/// Inputs up to these sizes ride along with the check, which saves a round trip of 14 on loopback.
inline constexpr std::size_t kLongestRider = 120 * kKiB;
inline constexpr std::size_t kAllRidersTogether = 240 * kKiB;
/// Of an all_reduce, per owner: a result is then sent while it is still in the cache.
inline constexpr std::size_t kBytesPerRound = kMiB;

}  // namespace closeranks::internal::tuning
