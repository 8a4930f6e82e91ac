#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "transport/wake_list.hpp"

namespace closeranks::internal {

inline constexpr std::size_t kMostRanksOnHost = 1024;

/// Why a communicator is broken.
struct Fault {
  enum class Kind : std::uint32_t { lost, timeout, other };

  Kind kind;
  std::vector<int> ranks;  ///< Those at fault.
  std::string message;
};

/// Where the ranks of a host post what all must know: that one has left, or the first fault.
class Notices {
 public:
  static std::size_t bytes(std::size_t ranks);

  Notices(std::byte* memory, int rank, Peers peers);

  bool has_fault() const { return first_reporter_->load() != 0; }
  /// Only if has_fault().
  Fault fault() const;
  /// Only the first fault stands. Threads must take turns to call this.
  void post_fault(const Fault& fault);

  bool has_left(int rank) const { return left_[rank].load(); }
  void post_leaving();

 private:
  /// Each rank has its own, so a rank that dies while writing one blocks nobody.
  struct Report {
    Fault::Kind kind;
    std::bitset<kMostRanksOnHost> ranks;
    std::array<char, 888> message;
  };

  void wake_all() const;

  std::atomic<int>* first_reporter_;  ///< Its rank plus one.
  std::atomic<bool>* left_;
  Report* reports_;
  int rank_;
  Peers peers_;
};

}  // namespace closeranks::internal
