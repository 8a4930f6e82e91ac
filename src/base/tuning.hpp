#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "base/system.hpp"

// Every threshold that chooses among ways to run a collective, with the measurement behind it.
// Times are microseconds on two cores. "Near" and "far" are Zen 3 cores (512 KiB of L2 each, 32 MiB
// of L3) that do and do not share the L3. "Xeon" is an Ice Lake (1.25 MiB of L2 each, 48 MiB of
// L3). No threshold changes a result.
namespace closeranks::internal::tuning {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

// Waiting.

/// A peer on another core answers in 0.1 (near) to 0.45 (far), and these take 1.25 (Xeon).
inline constexpr int kPollsBeforeYielding = 64;
/// A yield takes 0.45 if nothing else wants the core, and 2.3 or more if something ran (Xeon).
inline constexpr std::chrono::nanoseconds kYieldThatSwitched{1500};
/// Yielding lets a peer on the same core run, and costs far less than a sleep and a wake-up.
inline constexpr std::chrono::microseconds kYieldFor{1000};
/// An asynchronous call tries this long to end on the caller's thread, a quarter of a wake-up.
inline constexpr std::chrono::microseconds kLingerFor{10};

// Coalesced calls.

/// Members up to this size share one exchange. Their two extra copies then take about as long as a
/// small call of their own. Estimated, as is the size at which a pack still stays in the cache.
inline constexpr std::size_t kLargestPackedMember = 16 * kKiB;
inline constexpr std::size_t kLargestPack = 256 * kKiB;

// One host.

/// Up to here every rank reduces the whole array, which takes one step instead of two. On two ranks
/// that takes 3.2 against 4.2 at 16 KiB (far), and 17.9 against 15.3 at 256 KiB (near).
constexpr std::size_t one_step_limit(int ranks) {
  return ranks == 2 ? 32 * kKiB : 16 * kKiB / ranks + 256;
}

/// Up to here a blocking call of one step goes past the coroutines. An all_gather of this size
/// takes 4.5, and one of 8 bytes more takes 6.0 (Xeon).
inline constexpr std::size_t kLargestFastPath = 64 * kKiB;

/// What one thread moves in a step. A 4 MiB all_gather takes 1110, 950, 915, 865 and 895 (far) in
/// pieces of 16, 32, 64, 128 and 256 KiB, and 487 and 521 (Xeon) in pieces of 128 and 320 KiB. The
/// L2 has to hold the slots, the input and the output.
constexpr std::size_t piece_for(std::size_t second_level_bytes) {
  return std::clamp(second_level_bytes / 8, 128 * kKiB, 512 * kKiB);
}
/// This bounds staging memory.
inline constexpr std::size_t kLargestSlot = kMiB;

/// From here on an output is written past the caches, which saves reading it first. An all_gather
/// on two ranks then takes 466 against 298 at 4 MiB, and 2360 against 3780 at 16 MiB (near).
constexpr std::size_t stream_from(std::size_t last_level_bytes, std::size_t ranks) {
  return std::clamp(last_level_bytes / (2 * ranks), 2 * kMiB, 64 * kMiB);
}

/// From here on two ranks copy their own piece and the peer's in one loop. A 256 KiB all_gather
/// then takes 14.0 against 16.5, and one of 4 MiB 450 against 487; at 64 KiB nothing changes
/// (Xeon).
inline constexpr std::size_t kSmallestDoubleCopy = 32 * kKiB;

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

/// Waking a rank's other threads takes 40. Two threads copy this much in 770 against 2000 (Xeon).
inline constexpr std::size_t kSmallestCallForThreads = 8 * kMiB;
/// Handing out a part takes a flag's round trip, 0.3, and moving this much 4.2 (Xeon).
inline constexpr std::size_t kSmallestPartForAThread = 32 * kKiB;
/// Not measured: this many fill the largest slot with a piece each.
inline constexpr int kMostThreads = 8;

// Several hosts.

/// Inputs up to these sizes ride along with the check, which saves a round trip of 14 on loopback.
inline constexpr std::size_t kLongestInlinePayload = 120 * kKiB;
inline constexpr std::size_t kAllInlinePayloads = 240 * kKiB;
/// Of an all_reduce, per owner: a result is then sent while it is still in the cache.
inline constexpr std::size_t kBytesPerRound = kMiB;

}  // namespace closeranks::internal::tuning
