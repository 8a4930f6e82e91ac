#include "collectives/shm/adaptive_copy.hpp"

#include <algorithm>
#include <limits>

#include "base/copy.hpp"
#include "base/time.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {

void AdaptiveCopy::copy(std::byte* slot, const std::byte* from, std::size_t bytes) {
  // Each kind of store first finds the slots as the other kind left them, so that is not timed.
  constexpr unsigned kSettling = 4;
  constexpr unsigned kPerKind = kSettling + 2;
  // Streaming also slows the readers, which the root cannot see.
  constexpr double kMargin = 1.3;

  if (bytes < tuning::kSmallestTimedPiece) return copy_bytes(slot, from, bytes);
  const unsigned piece = pieces_++ % tuning::kPiecesBetweenTrials;
  const bool streams = streams_ != (piece >= kPerKind && piece < 2 * kPerKind);
  const auto write = streams ? stream_bytes : copy_bytes;
  if (piece == 0) costs_.fill(std::numeric_limits<double>::infinity());
  if (piece >= 2 * kPerKind || piece % kPerKind < kSettling) return write(slot, from, bytes);

  const TimePoint start = Clock::now();
  write(slot, from, bytes);
  const std::chrono::duration<double> taken = Clock::now() - start;
  costs_[streams] = std::min(costs_[streams], taken.count() / static_cast<double>(bytes));
  if (piece == 2 * kPerKind - 1) streams_ = costs_[1] * kMargin < costs_[0];
}

}  // namespace closeranks::internal
