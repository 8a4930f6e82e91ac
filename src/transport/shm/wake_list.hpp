#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/system.hpp"
#include "transport/shm/endpoint.hpp"

namespace closeranks::internal {

/// The ranks of one group on this host.
struct Peers {
  std::size_t size() const { return processes.size(); }
  void ring(std::size_t rank, std::uint32_t kinds) const {
    processes[rank]->doorbell().ring(kinds, group);
  }

  GroupId group;
  std::span<const std::shared_ptr<Peer>> processes;
};

/// Says, in shared memory, which ranks sleep until some event. While nobody does, its cache lines
/// are only read, and an event costs no system call. A sleeper arms and then looks for the event;
/// a waker makes the event and then looks here. Both are sequentially consistent, so at least one
/// of them sees the other.
class WakeList {
 public:
  static std::size_t bytes(std::size_t ranks) {
    return round_up(ranks * sizeof(Flag), 2 * kCacheLine);
  }

  WakeList(std::byte* memory, Peers peers)
      : flags_(reinterpret_cast<Flag*>(memory)), peers_(peers) {}

  const Peer& process(int rank) const { return *peers_.processes[rank]; }

  void arm(int rank, Sleepers kind) { flags_[rank].fetch_or(kind); }
  void disarm(int rank, Sleepers kind) {
    if ((flags_[rank].load() & kind) != 0) flags_[rank].fetch_and(~kind);
  }

  void wake(int rank) {
    if (flags_[rank].load() == 0) return;
    if (const std::uint32_t kinds = flags_[rank].exchange(0)) peers_.ring(rank, kinds);
  }

 private:
  using Flag = std::atomic<std::uint32_t>;

  Flag* flags_;
  Peers peers_;
};

}  // namespace closeranks::internal
