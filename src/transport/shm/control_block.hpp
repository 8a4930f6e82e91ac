#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "transport/shm/wake_list.hpp"

namespace closeranks::internal {

inline constexpr std::size_t kMostRanksOnHost = 1024;

/// Why a communicator is broken.
struct Fault {
  enum class Kind : std::uint32_t { lost, timeout, other };

  Kind kind;
  std::vector<int> members;  ///< The ids of those at fault.
  std::string message;
};

/// Where the ranks of a host post what all must know: that one has left, or the first fault.
class ShmControlBlock {
 public:
  static std::size_t bytes(std::size_t ranks);

  ShmControlBlock(std::byte* memory, int rank, Peers peers);

  /// Detaches the mapping that starts with the control block, and keeps a private copy of the
  /// block.
  void detach(Mapping& mapping);

  bool has_fault() const { return first_reporter_->load() != 0; }
  /// Only if has_fault().
  Fault fault() const;
  /// Only the first fault stands.
  void post_fault(const Fault& fault);

  bool has_left(int rank) const { return left_[rank].load(); }
  void post_leaving();

  /// How many collectives a rank has entered and finished. Only a communicator that spans hosts
  /// keeps count.
  struct Progress {
    std::uint64_t entered;
    std::uint64_t finished;
  };
  Progress progress(int rank) const {
    const std::uint64_t changes = progress_[rank].load();
    return {(changes + 1) / 2, changes / 2};
  }
  void post_progress(Progress progress) {
    progress_[rank_].store(progress.entered + progress.finished, std::memory_order_release);
  }

  /// Grows whenever a rank of this host moves a collective's bytes over the network.
  std::uint64_t traffic() const { return progress_[peers_.size()].load(std::memory_order_relaxed); }
  void post_traffic() { progress_[peers_.size()].fetch_add(1, std::memory_order_relaxed); }

 private:
  /// Each rank has its own, so a rank that dies while writing one blocks nobody.
  struct Report {
    Fault::Kind kind;
    std::uint32_t count;
    std::array<int, 1024> members;
    std::array<char, 2040> message;
  };

  /// Into fresh memory of the same size. It touches only the pages that are in use.
  void copy_to(std::byte* memory) const;
  void wake_all() const;

  std::atomic<int>* first_reporter_;  ///< Its rank plus one.
  std::atomic<bool>* left_;
  std::atomic<std::uint64_t>* progress_;
  Report* reports_;
  int rank_;
  Peers peers_;
  mutable std::mutex reporting_;
};

}  // namespace closeranks::internal
