#pragma once

#include <cstdint>

#include "membership/agreement_message.hpp"

namespace closeranks::internal {

/// Where one rank stands in the collectives of an elastic communicator.
///
/// A rank *prepares* a call once it has the result, and *commits* it once it knows that all ranks
/// have prepared it. After a fault it prepares no more; so the least that any survivor has prepared
/// covers every call that anyone committed, and no call whose result a survivor lacks.
class CommitState {
 public:
  void prepare() { prepared_ = committed_ + 1; }
  void commit() { prepared_ = ++committed_; }
  /// Returns what to report.
  std::uint64_t seal() {
    sealed_ = true;
    return prepared_;
  }

  bool sealed() const { return sealed_; }
  /// Whether another rank may have committed a call that this one has not.
  bool in_doubt() const { return prepared_ > committed_; }
  /// Whether the call in doubt succeeded.
  bool committed_by(const Outcome& decision) const {
    return in_doubt() && decision.committed >= prepared_;
  }

 private:
  std::uint64_t prepared_ = 0;
  std::uint64_t committed_ = 0;
  bool sealed_ = false;
};

}  // namespace closeranks::internal
