#pragma once

#include <vector>

#include "base/region.hpp"
#include "base/serialize.hpp"
#include "collectives/call.hpp"
#include "collectives/undo.hpp"

namespace closeranks::internal {

inline std::size_t total_bytes(const std::vector<Region>& regions) {
  std::size_t bytes = 0;
  for (const Region& region : regions) bytes += region.bytes();
  return bytes;
}

/// The memory that the running call reads and writes on this rank, and the care that it needs when
/// an output overlaps an input.
class Buffers {
 public:
  Buffers(int rank, int size);

  /// `undo`, if not null, gets what the call may overwrite of its inputs. With `save_in_stages`
  /// that happens only as the algorithm calls save_output().
  void begin(const Call& call, Undo* undo, bool save_in_stages);
  void end() {
    if (!input_copy_.empty()) input_copy_ = Bytes();
  }

  /// One region for an array, one per rank for pieces, none for a side that this rank lacks.
  const std::vector<Region>& inputs() const { return inputs_; }
  const std::vector<Region>& outputs() const { return outputs_; }

  /// For a collective that does not reduce: the part of this rank's input that is for `rank`, and
  /// the part of its output that is from `rank`. Empty if there is none.
  Region piece_for(int rank) const;
  Region piece_from(int rank) const;
  /// piece_for or piece_from, for every rank.
  std::vector<Region> all_pieces(Region (Buffers::*piece)(int) const) const;

  /// Must precede any write to the output's first `bytes`, if they are saved in stages.
  void save_output(std::size_t bytes) {
    if (staged_undo_ != nullptr) staged_undo_->save_promised(bytes);
  }
  /// Not null if the algorithm may instead save the input itself, in the passes that read it: each
  /// byte at its own offset from here, which starts a cache line.
  std::byte* room_to_save_input() const {
    const bool in_place =
        staged_undo_ != nullptr && inputs_[0].contiguous() && inputs_[0].same_as(outputs_[0]);
    return in_place ? staged_undo_->promised_room() : nullptr;
  }
  /// The algorithm has saved the first `bytes`.
  void note_input_saved(std::size_t bytes) { staged_undo_->note_saved(bytes); }
  /// For an algorithm that may write a range of an output before it has read that of every input.
  void copy_inputs_that_outputs_reuse();

 private:
  void save_inputs_at_risk(Undo& undo, bool in_stages);
  template <class Harmless>
  void copy_inputs_unless(Harmless&& harmless);

  int rank_;
  int size_;
  const Call* call_ = nullptr;
  std::vector<Region> inputs_;
  std::vector<Region> outputs_;
  Undo* staged_undo_ = nullptr;
  Bytes input_copy_;
};

}  // namespace closeranks::internal
