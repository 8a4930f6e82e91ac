#pragma once

#include <cstdint>

#include "membership/agreement_message.hpp"

namespace closeranks::internal {

/// Where one rank stands in the collectives of an elastic communicator.
///
/// A rank *prepares* a call once it has the result, and *concludes* it once it knows that all ranks
/// have prepared it. After a fault it prepares no more; so the least that any survivor has prepared
/// covers every call that anyone concluded, and no call whose result a survivor lacks.
class Ledger {
 public:
  void prepare() { prepared_ = concluded_ + 1; }
  void conclude() { prepared_ = ++concluded_; }
  /// Returns what to report.
  std::uint64_t seal() {
    sealed_ = true;
    return prepared_;
  }

  bool sealed() const { return sealed_; }
  /// Whether another rank may have concluded a call that this one has not.
  bool in_doubt() const { return prepared_ > concluded_; }
  /// Whether the call in doubt succeeded.
  bool upheld_by(const Outcome& verdict) const {
    return in_doubt() && verdict.committed >= prepared_;
  }

 private:
  std::uint64_t prepared_ = 0;
  std::uint64_t concluded_ = 0;
  bool sealed_ = false;
};

}  // namespace closeranks::internal
