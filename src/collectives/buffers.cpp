#include "collectives/buffers.hpp"

#include <algorithm>

namespace closeranks::internal {

Buffers::Buffers(int rank, int size) : rank_(rank), size_(size) {
  inputs_.reserve(size);
  outputs_.reserve(size);
}

void Buffers::begin(const Call& call, Undo* undo, bool save_in_stages) {
  const auto collect = [&](Form form, const Pieces& pieces, std::vector<Region>& regions) {
    regions.clear();
    for_each_region(form, pieces, size_,
                    [&](int /*rank*/, const Region& region) { regions.push_back(region); });
  };
  call_ = &call;
  staged_undo_ = nullptr;
  collect(call.input_form(rank_), call.input, inputs_);
  collect(call.output_form(rank_), call.output, outputs_);
  // A custom collective owns its data. Any arrays of its call have only a shape.
  if (call.custom) return;
  if (undo != nullptr) save_inputs_at_risk(*undo, save_in_stages);
  // Algorithms read a range of every input before they write that range of any output.
  copy_inputs_unless(
      [](const Region& input, const Region& output) { return input.same_as(output); });
}

Region Buffers::piece_for(int rank) const {
  if (inputs_.empty() || (call_->collective == Collective::gather && rank != call_->root))
    return {};
  return inputs_[call_->traits().input == Form::pieces ? rank : 0];
}

Region Buffers::piece_from(int rank) const {
  if (outputs_.empty()) return {};
  if (call_->traits().output == Form::pieces) return outputs_[rank];
  return rank == call_->root ? outputs_[0] : Region();
}

std::vector<Region> Buffers::all_pieces(Region (Buffers::*piece)(int) const) const {
  std::vector<Region> pieces(size_);
  for (int rank = 0; rank < size_; ++rank) pieces[rank] = (this->*piece)(rank);
  return pieces;
}

// The undo restores the output that overlaps an input, since the input itself may be read-only.
void Buffers::save_inputs_at_risk(Undo& undo, bool in_stages) {
  const Call& call = *call_;
  // Away from the root a broadcast has no input, but its buffer must be restored if it is in place.
  const bool in_place_broadcast = call.collective == Collective::broadcast &&
                                  call.input.whole().data() == call.output.whole().data();
  for (const Region& output : outputs_) {
    const auto overlaps = [&](const Region& input) { return input.may_overlap(output); };
    if (inputs_.empty() ? !in_place_broadcast : std::ranges::none_of(inputs_, overlaps)) continue;
    const bool stays = !call.traits().reduces && call.wire == Wire::none &&
                       output.same_as(piece_from(rank_)) && output.same_as(piece_for(rank_));
    if (in_stages) {
      undo.promise(output);
      staged_undo_ = &undo;
    } else if (!stays) {
      undo.save(output);
    }
  }
}

void Buffers::copy_inputs_that_outputs_reuse() {
  // gather and scatter have one array, and it may be the root's own piece, which never moves.
  const bool one_array = inputs_.size() == 1 || outputs_.size() == 1;
  const Region own = piece_for(rank_);
  const bool own_stays = one_array && own.same_as(piece_from(rank_));
  copy_inputs_unless([&](const Region& input, const Region& output) {
    return own_stays && input.same_as(own) && output.same_as(own);
  });
}

template <class Harmless>
void Buffers::copy_inputs_unless(Harmless&& harmless) {
  const auto at_risk = [&](const Region& input) {
    return std::ranges::any_of(outputs_, [&](const Region& output) {
      return input.may_overlap(output) && !harmless(input, output);
    });
  };
  if (std::ranges::none_of(inputs_, at_risk)) return;
  input_copy_.resize(total_bytes(inputs_));
  std::byte* next = input_copy_.data();
  for (Region& input : inputs_) {
    input.read(0, input.bytes(), next);
    input = Region(next, input.bytes());
    next += input.bytes();
  }
}

}  // namespace closeranks::internal
