#include "collectives/context.hpp"

#include <algorithm>

#include "collectives/algorithms.hpp"
#include "collectives/compressed/compressed.hpp"
#include "collectives/multihost/multihost.hpp"

namespace closeranks::internal {
namespace {

Task meet(CollectiveContext& context) { co_await context.step(); }

}  // namespace

// These algorithms allocate as they go. With a step after them, a rank that runs out of memory
// knows that no other has committed the call.
Task CollectiveContext::meet_and_run(CollectiveContext& context) {
  co_await context.step();
  context.last_step_due_ = context.elastic_;
  co_await run_after_check(context, context.largest_aux());
  if (std::exchange(context.last_step_due_, false)) co_await context.step();
}

Task CollectiveContext::choose_algorithm(CollectiveContext& context) {
  if (context.spans_hosts()) return run_across_hosts(context);
  if (context.rejected()) return meet(context);
  if (context.call().runs_after_check()) return meet_and_run(context);
  switch (context.call().collective) {
    case Collective::all_reduce:
    case Collective::reduce:
      return reduce_array(context);
    case Collective::reduce_scatter:
      return reduce_pieces(context);
    case Collective::broadcast:
    case Collective::all_gather:
    case Collective::gather:
    case Collective::split:
    case Collective::agree:
    case Collective::grow:
    case Collective::rebalance:
      return share_array(context);
    case Collective::scatter:
    case Collective::all_to_all:
      return deal_pieces(context);
    case Collective::barrier:
    case Collective::init:
    case Collective::dispatch:
    case Collective::combine:
      break;
  }
  return meet(context);
}

namespace {

void collect(Form form, const Pieces& pieces, int size, std::vector<Region>& regions) {
  regions.clear();
  for_each_region(form, pieces, size,
                  [&](int /*rank*/, const Region& region) { regions.push_back(region); });
}

std::byte* at_least(std::size_t bytes, Bytes& memory) {
  if (memory.size() < bytes) memory = Bytes(bytes);
  return memory.data();
}

// A frame follows one word that says whether it is on the heap.
using FrameWord = std::max_align_t;

std::size_t frame_words(std::size_t bytes) { return bytes / sizeof(FrameWord) + 2; }

void* frame_in(FrameWord* words, bool on_heap) {
  *reinterpret_cast<bool*>(words) = on_heap;
  return words + 1;
}

}  // namespace

Task run_after_check(CollectiveContext& context, std::uint64_t largest_aux) {
  const auto& custom = context.call().custom;
  return custom ? custom->run(context, largest_aux) : run_compressed(context, largest_aux);
}

void* Task::promise_type::operator new(std::size_t bytes, CollectiveContext& context) {
  if (context.running()) return operator new(bytes);
  if (context.frame_.size() < frame_words(bytes)) context.frame_.resize(frame_words(bytes));
  return frame_in(context.frame_.data(), false);
}

void* Task::promise_type::operator new(std::size_t bytes) {
  return frame_in(new FrameWord[frame_words(bytes)], true);
}

void Task::promise_type::operator delete(void* frame) {
  FrameWord* words = static_cast<FrameWord*>(frame) - 1;
  if (*reinterpret_cast<bool*>(words)) delete[] words;
}

CollectiveContext::CollectiveContext(Slots& slots, NetTransfers& net, const Topology& topology,
                                     const std::vector<int>& members, Isa isa, bool elastic)
    : slots_(slots),
      net_(net),
      topology_(topology),
      members_(members),
      rank_(topology.rank()),
      size_(topology.size()),
      spans_hosts_(topology.hosts() > 1),
      isa_(isa),
      elastic_(elastic),
      aux_(members.size()),
      sources_(members.size()),
      factors_(members.size()) {
  inputs_.reserve(members.size());
  outputs_.reserve(members.size());
  // A link may still be sending from a slot after its step.
  if (size_ == 2 && !spans_hosts_) slots.trade_slots();
}

bool CollectiveContext::begin(const ValidatedCall& validated, Undo* undo) {
  validated_ = &validated;
  ++call_number_;
  checked_ = spans_hosts_;
  staged_undo_ = nullptr;
  aux_[rank_] = validated.signature.aux;
  if (!rejected()) {
    collect(call().input_form(rank_), call().input, size_, inputs_);
    collect(call().output_form(rank_), call().output, size_, outputs_);
    if (undo != nullptr) save_inputs_at_risk(*undo);
    // Algorithms read a range of every input before they write that range of any output.
    copy_inputs_unless(
        [](const Region& input, const Region& output) { return input.same_as(output); });
    prepare_copy_engine();
  }
  task_ = choose_algorithm(*this);
  return task_.resume();
}

void CollectiveContext::prepare_copy_engine() {
  const auto total = [](const std::vector<Region>& regions) {
    std::size_t bytes = 0;
    for (const Region& region : regions) bytes += region.bytes();
    return bytes;
  };
  const bool in_place = call().traits().input == call().traits().output && !inputs_.empty() &&
                        !outputs_.empty() && inputs_[0].same_as(outputs_[0]);
  copy_engine_.begin(total(inputs_), total(outputs_), in_place, validated_->blocking);
}

void CollectiveContext::begin_commit_barrier() { task_ = barrier_across_hosts(*this); }

// What is put back is the output, since an input may not be written.
void CollectiveContext::save_inputs_at_risk(Undo& undo) {
  const Call& own = call();
  // Away from the root a broadcast has no input, yet one that is in place has something to lose.
  const bool in_place_broadcast = own.collective == Collective::broadcast &&
                                  own.input.whole().data() == own.output.whole().data();
  for (const Region& output : outputs_) {
    const auto overlaps = [&](const Region& input) { return input.may_overlap(output); };
    if (inputs_.empty() ? !in_place_broadcast : std::ranges::none_of(inputs_, overlaps)) continue;
    const bool stays = !own.traits().reduces && own.wire == Wire::none &&
                       output.same_as(piece_from(*this, rank_)) &&
                       output.same_as(piece_for(*this, rank_));
    if (own.collective == Collective::all_reduce && !spans_hosts_ && own.wire == Wire::none) {
      undo.promise(output);
      staged_undo_ = &undo;
    } else if (!stays) {
      undo.save(output);
    }
  }
}

bool CollectiveContext::resume() {
  if (!std::exchange(checked_, true) && !all_agree()) task_ = report_mismatch(*this);
  return task_.resume();
}

// The links let go first, since they may be using memory that belongs to the task.
void CollectiveContext::end(bool sound) {
  if (spans_hosts_) net_.release(!sound);
  task_ = {};
  last_step_due_ = false;
  if (!input_copy_.empty()) input_copy_ = Bytes();
}

void CollectiveContext::free_memory() {
  staging_ = Bytes();
  encoded_scratch_ = Bytes();
  partials_.reset();
}

std::vector<int> CollectiveContext::awaited() const {
  std::vector<int> ranks = net_.awaited();
  for (const int local : slots_.absent()) ranks.push_back(topology_.host_ranks()[local]);
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

std::byte* CollectiveContext::scratch(std::size_t bytes) { return at_least(bytes, staging_); }

std::byte* CollectiveContext::encoded_scratch(std::size_t bytes) {
  return at_least(bytes, encoded_scratch_);
}

bool CollectiveContext::all_agree() {
  const Signature& mine = validated_->signature;
  std::uint64_t differences = 0;
  std::uint64_t checksum = mine.checksum;
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) continue;
    const auto [their_digest, their_checksum, their_aux] = slots_.stamp(other);
    differences |= their_digest ^ mine.digest;
    checksum += their_checksum;
    aux_[other] = their_aux;
  }
  return differences == 0 && checksum == 0;
}

void CollectiveContext::copy_inputs_that_outputs_reuse() {
  // gather and scatter have one array, and it may be the root's own piece, which never moves.
  const bool one_array = inputs_.size() == 1 || outputs_.size() == 1;
  const Region own = piece_for(*this, rank_);
  const bool own_stays = one_array && own.same_as(piece_from(*this, rank_));
  copy_inputs_unless([&](const Region& input, const Region& output) {
    return own_stays && input.same_as(own) && output.same_as(own);
  });
}

template <class Harmless>
void CollectiveContext::copy_inputs_unless(Harmless&& harmless) {
  const auto at_risk = [&](const Region& input) {
    return std::ranges::any_of(outputs_, [&](const Region& output) {
      return input.may_overlap(output) && !harmless(input, output);
    });
  };
  if (std::ranges::none_of(inputs_, at_risk)) return;
  std::size_t total = 0;
  for (const Region& input : inputs_) total += input.bytes();
  input_copy_.resize(total);
  std::byte* next = input_copy_.data();
  for (Region& input : inputs_) {
    input.read(0, input.bytes(), next);
    input = Region(next, input.bytes());
    next += input.bytes();
  }
}

}  // namespace closeranks::internal
