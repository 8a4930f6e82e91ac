#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "base/serialize.hpp"
#include "collectives/check/signature.hpp"
#include "collectives/undo.hpp"

namespace closeranks::internal {

/// Small calls of one kind, which run as one call. Their arrays are copied only when that call
/// begins, since the calls before it may still be writing them.
class CoalescedCall {
 public:
  /// Each rank's piece of a member, or its whole array, has `bytes`.
  void add(Call&& member, std::size_t bytes);
  std::size_t piece_bytes() const { return piece_bytes_; }

  /// The call that stands for the members. The coalesced calls of a batch share `memory`.
  Call combined(std::shared_ptr<Bytes> memory, int size);
  /// How many bytes of `memory` the combined call needs.
  std::size_t room(int size) const;

  /// Before the combined call begins.
  void load();
  /// After the combined call. `undo`, if not null, gets what this overwrites. Only the first call
  /// after load() does anything.
  void unload(Undo* undo);

 private:
  template <class Visit>
  void for_each_part(Form form, Pieces Call::*side, std::byte* memory, Visit&& visit) const;
  std::size_t output_offset(int size) const;

  std::vector<Call> members_;
  std::size_t piece_bytes_ = 0;
  int size_ = 0;
  std::shared_ptr<Bytes> memory_;
  bool loaded_ = false;
};

/// Turns validated calls of one collective, reduction, root and timeout, with no wire format, into
/// fewer. The check of the first covers them all. Each reads its input as it was before them all.
std::vector<ValidatedCall> coalesce(std::vector<ValidatedCall> calls, Results results, int rank,
                                    int size, Isa isa);

}  // namespace closeranks::internal
