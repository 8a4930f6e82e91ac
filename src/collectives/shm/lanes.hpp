#pragma once

#include <algorithm>
#include <cstddef>

#include "collectives/context.hpp"

namespace closeranks::internal {

/// A slot that holds something for several ranks is cut into equal lanes. This is their width when
/// no piece exceeds `largest` bytes. It is a whole number of elements of any dtype that can be
/// reduced.
inline std::size_t lane_width(const Slots& slots, std::size_t largest, std::size_t lanes) {
  constexpr std::size_t kWidestElement = 16;
  if (largest <= kWidestElement) return kWidestElement;
  const std::size_t needed =
      largest <= Slots::kInlineBytes ? Slots::kInlineBytes : round_up(largest, kCacheLine);
  if (needed * lanes <= slots.capacity()) return needed;
  return slots.capacity() / lanes / kCacheLine * kCacheLine;
}

/// How the ranks of a host exchange pieces: each has a lane in its slot for every other rank. With
/// no lane for the writer itself, two ranks use the same cache lines of the slots that they trade.
class Lanes {
 public:
  /// The writer and its readers must pass the same `largest`, which is as for lane_width().
  Lanes(const Slots& slots, std::size_t largest)
      : slots_(slots),
        count_(std::max(slots.size() - 1, 1)),
        width_(lane_width(slots, largest, count_)) {}
  /// The widest that the slots allow.
  explicit Lanes(const Slots& slots) : Lanes(slots, slots.capacity()) {}

  std::size_t width() const { return width_; }
  /// As Slots::outbox() takes it.
  std::size_t payload() const { return width_ * count_; }
  /// Which lane of one local rank's slot is for another.
  static std::size_t index(int writer, int reader) { return reader - (reader > writer ? 1 : 0); }

  std::byte* to(int reader) const {
    return slots_.outbox(payload()) + index(slots_.rank(), reader) * width_;
  }
  const std::byte* from(int writer) const {
    return slots_.inbox(writer, payload()) + index(writer, slots_.rank()) * width_;
  }

  /// Fills the lanes from `pieces`, which are by rank or absent: up to `limit` bytes from `offset`.
  void stage(CollectiveContext& context, std::span<const Region> pieces, std::size_t offset,
             std::size_t limit) const {
    for (int local = 0; !pieces.empty() && local < slots_.size(); ++local) {
      if (local == slots_.rank()) continue;
      const Region& piece = pieces[context.topology().host_ranks()[local]];
      context.copy_engine().stage(piece, offset, piece.clip(offset, limit), to(local));
    }
  }

 private:
  const Slots& slots_;
  std::size_t count_;
  std::size_t width_;
};

}  // namespace closeranks::internal
