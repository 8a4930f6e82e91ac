#include "transport/shm/rings.hpp"

#include <algorithm>
#include <bit>

namespace closeranks::internal {

// The rings into a rank take 4 MiB at most, up to 256 ranks.
std::size_t Rings::capacity_for(std::size_t ranks) {
  return std::clamp<std::size_t>(std::bit_floor((4 << 20) / ranks), 16 << 10, 256 << 10);
}

std::size_t Rings::bytes(std::size_t ranks) {
  return header_bytes(ranks) + ranks * ranks * capacity_for(ranks);
}

std::size_t Rings::header_bytes(std::size_t ranks) {
  return WakeList::bytes(ranks) + ranks * ranks * sizeof(Counters);
}

Rings::Rings(std::byte* memory, int rank, Peers peers)
    : sleepers_(memory, peers),
      counters_(reinterpret_cast<Counters*>(memory + WakeList::bytes(peers.size()))),
      rings_(reinterpret_cast<std::byte*>(counters_ + peers.size() * peers.size())),
      capacity_(capacity_for(peers.size())),
      rank_(rank),
      cursors_(peers.size()) {}

std::uint64_t& Rings::length_at(std::size_t pair, std::uint64_t position) const {
  return *reinterpret_cast<std::uint64_t*>(rings_ + pair * capacity_ + position % capacity_);
}

std::byte* Rings::reserve(int destination, std::size_t bytes) {
  Cursors& cursors = cursors_[destination];
  const std::size_t ring = pair(rank_, destination);
  const bool fits_before_end = cursors.written % capacity_ + footprint(bytes) <= capacity_;
  const std::uint64_t start =
      fits_before_end ? cursors.written : round_up(cursors.written, capacity_);
  cursors.reserved = start + footprint(bytes);
  if (cursors.reserved > cursors.room_until) {
    cursors.room_until = counters_[ring].read.load() + capacity_;
    if (cursors.reserved > cursors.room_until) return nullptr;
  }
  if (!fits_before_end) length_at(ring, cursors.written) = 0;
  std::uint64_t& length = length_at(ring, start);
  length = bytes;
  return reinterpret_cast<std::byte*>(&length + 1);
}

void Rings::commit(int destination) {
  Cursors& cursors = cursors_[destination];
  cursors.written = cursors.reserved;
  counters_[pair(rank_, destination)].written.store(cursors.written);
  process(rank_).publish_cpu();
  sleepers_.wake(destination);
}

std::span<const std::byte> Rings::peek(int source) {
  std::uint64_t& position = cursors_[source].read;
  const std::size_t ring = pair(source, rank_);
  if (counters_[ring].written.load() == position) return {};
  if (length_at(ring, position) == 0) position = round_up(position, capacity_);
  const std::uint64_t& length = length_at(ring, position);
  return {reinterpret_cast<const std::byte*>(&length + 1), length};
}

void Rings::pop(int source) {
  std::uint64_t& position = cursors_[source].read;
  const std::size_t ring = pair(source, rank_);
  position += footprint(length_at(ring, position));
  counters_[ring].read.store(position);
  sleepers_.wake(source);
}

}  // namespace closeranks::internal
