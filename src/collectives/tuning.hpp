#pragma once

#include <algorithm>
#include <cstddef>

#include "base/system.hpp"
#include "base/tuning.hpp"

// The thresholds of the collectives, in bytes unless they say otherwise. None changes a result.
namespace closeranks::internal::tuning {

/// Whether two ranks trade their slots, which is all that sets two ranks apart from more. Only a
/// benchmark clears this, before init and on both ranks.
inline bool pairs_trade_slots = true;

// For select.cpp.

/// Up to here, a request and a coroutine are a noticeable part of a blocking call's time.
inline constexpr std::size_t kLargestFastPath = 64 * kKiB;

/// Up to here, one step in which every rank reduces the whole array is faster than two steps.
constexpr std::size_t one_shot_limit(int ranks) { return 32 * kKiB / std::max(ranks - 1, 1) + 256; }

/// An input that goes inline saves a round trip, but is sent to every host.
inline constexpr std::size_t kLargestInlinePayload = 120 * kKiB;
inline constexpr std::size_t kAllInlinePayloads = 240 * kKiB;

/// A chain needs the least bandwidth of each host, and a tree the fewest hops.
inline constexpr std::size_t kChainBytesPerHost = 256 * kKiB;

// Coalesced calls. Both are estimates.

/// Up to here, a member's two extra copies take less time than a call of its own.
inline constexpr std::size_t kLargestCoalescedMember = 16 * kKiB;
/// Up to here, the members stay in the cache between those copies.
inline constexpr std::size_t kLargestCoalescedCall = 256 * kKiB;

// Within the algorithms for one host.

/// AdaptiveCopy times pieces of at least this size, and starts a trial once in so many pieces.
inline constexpr std::size_t kSmallestTimedPiece = 4 * kKiB;
inline constexpr unsigned kPiecesBetweenTrials = 256;

/// From here on, a call gains far more from the rank's copy threads than waking them costs.
inline constexpr std::size_t kSmallestCallForThreads = 8 * kMiB;

// Within the algorithms for several hosts.

/// How many chunks are started before the first is finished. More would cover a longer round trip,
/// but leave the cache.
inline constexpr std::size_t kChunksAhead = 2;
/// An all_reduce uses fewer owners if their pieces would be smaller, which saves messages.
inline constexpr std::size_t kSmallestOwnedPiece = 8 * kKiB;
/// Of one chunk of a reduce-scatter: the scratch memory in each direction, and one rank's piece.
inline constexpr std::size_t kChunkScratch = 2 * kMiB;
inline constexpr std::size_t kLargestChunk = 512 * kKiB;

/// Of one round of a compressed call, in elements: all pieces together, and the least for each.
inline constexpr std::size_t kElementsPerCompressedRound = 1 << 20;
inline constexpr std::size_t kFewestElementsPerCompressedPiece = 8 << 10;

// dispatch and combine.

/// The scratch memory for one window of tokens, and the most tokens in a window.
inline constexpr std::size_t kWindowScratch = 512 * kKiB;
inline constexpr std::size_t kMostTokensPerWindow = 4096;
/// From these sizes on, a dispatch takes a step to ask whether all ranks got their memory. Below
/// them, a rank that runs out breaks the communicator, as in any other collective.
inline constexpr std::size_t kLargeRoutingTable = 128 * kKiB;
inline constexpr std::size_t kLargeDispatchedRows = kMiB;

}  // namespace closeranks::internal::tuning
